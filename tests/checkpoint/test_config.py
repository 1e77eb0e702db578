import json
from dataclasses import replace

import numpy as np
import pytest
from support import shared

from finback import InputError
from finback.checkpoint.catalog import CATALOG
from finback.checkpoint.config import read_config, read_generation
from finback.checkpoint.fields import Fields

BASE = CATALOG["r1-1.5b"].config
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def read(**changes):
    return read_config(Fields(BASE | changes, "config.json"))


@pytest.mark.parametrize("name", ["r1-1.5b", "r1-7b", "r1-8b", "r1-0528-8b"])
def test_the_catalog_has_the_published_shapes(name):
    entry = CATALOG[name]
    published = shared.path(f"model-cards/{entry.repo.split('/')[1]}/config.json")
    assert read_config(Fields.read(published)) == read_config(Fields(entry.config, name))


@pytest.mark.parametrize(
    "scaling",
    [
        CATALOG["r1-8b"].config["rope_scaling"],
        {"rope_type": "linear", "factor": 3.0},
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_is_that_of_transformers(scaling):
    from transformers import Qwen2Config
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

    settings = {"rope_scaling": dict(scaling), "rope_theta": 1e6}
    rope = read(**settings).rope
    theirs = Qwen2RotaryEmbedding(Qwen2Config(**BASE | settings))
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq, rtol=2e-6)
    assert rope.gain == pytest.approx(theirs.attention_scaling)


def test_every_spelling_of_rope_gives_the_same_model():
    older = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}
    top_level = read(rope_theta=1e6, rope_scaling=YARN)
    assert top_level == read(rope_theta=1000000, rope_scaling=older)
    assert top_level == read(rope_parameters=YARN | {"rope_theta": 1e6}, rope_scaling=None)
    assert top_level == read(rope_parameters={"rope_theta": 1e6}, rope_scaling=YARN)
    assert top_level != read(rope_scaling=YARN)


def test_attn_factor_cancels_the_gain_of_yarn():
    rope = read_config(Fields(CATALOG["r1-0528-8b"].config, "")).rope
    assert rope.gain == pytest.approx(1)
    slowed = np.array(read(rope_theta=1e6).rope.frequencies) / rope.frequencies
    assert slowed[23] == pytest.approx(1) and slowed[24] > 1.01
    assert slowed[40] == pytest.approx(4) and slowed[39] < 3.9


def test_a_window_counts_only_if_it_is_used():
    window = {"sliding_window": 4096, "max_window_layers": 21}
    assert read(**window, use_sliding_window=False) == read()
    assert read(**window, use_sliding_window=True) == replace(read(), context=4096)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "1536"}, 'hidden_size must be a whole number, not "1536"'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be above zero"),
        ({"num_hidden_layers": True}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 5}, "num_key_value_heads must divide"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_scaling": YARN | {"stretch": 2}}, "rope_scaling.stretch is no known setting"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type is 'longrope'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config .* awq"),
    ],
)
def test_a_bad_field_is_named_with_its_file(changes, message):
    with pytest.raises(InputError, match=f"config.json: {message}"):
        read(**changes)


@pytest.mark.parametrize(
    ("text", "temperature"),
    [
        ("{}", None),
        ('{"do_sample": true}', 1),
        ('{"do_sample": true, "temperature": 0.7}', 0.7),
        ('{"do_sample": false, "temperature": 0.7}', 0),
    ],
)
def test_do_sample_decides_the_default_temperature(text, temperature):
    generation = read_generation(Fields(json.loads(text), ""), Fields({"eos_token_id": [4, 5]}, ""))
    assert generation.sampling.temperature == temperature
    assert generation.stop_tokens == {4, 5}
