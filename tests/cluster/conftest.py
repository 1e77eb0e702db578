from functools import cache

import pytest
from support import deepseek

# Every cut among eight ranks falls on a block of 32.
SHAPES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
SHAPES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "n_routed_experts": 16}
SHAPES |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}


@pytest.fixture(scope="session")
def splittable(tmp_path_factory):
    """A tiny DeepSeek-V3 in one of support.deepseek's quantised forms."""
    root = tmp_path_factory.mktemp("splittable")
    source = deepseek.save(root / "source", **SHAPES)
    return cache(lambda form: deepseek.quantize(source, root / form, form, block=32)[0])
