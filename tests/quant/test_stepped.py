"""int4 with whole steps under one factor, which is the native runner's default."""

import numpy as np
import pytest
from support import oracle, tiny

from finback import LLM
from finback.graph.ops import Linear
from finback.quant.integer import INT4
from finback.quant.quantize import convert, is_finite
from finback.quant.stepped import STEPPED


def error(weights, encoding):
    return np.square(convert(weights, encoding).decode() - weights).sum()


@pytest.mark.parametrize("size", [1e-3, 0.02, 300])
@pytest.mark.parametrize("spread", [0, 0.25])
def test_it_loses_less_than_plain_int4_in_fewer_bytes(isa, size, spread):
    random = np.random.default_rng(0)
    blocks = random.normal(0, size, (33, 24, 32)) * np.exp(random.normal(0, spread, (33, 24, 1)))
    weights = blocks.reshape(33, -1).astype(np.float32)
    assert error(weights, STEPPED) < 0.9 * error(weights, INT4)
    assert STEPPED.size(weights.shape) / INT4.size(weights.shape) == 69 / 72


def test_zeros_stay_zero_and_faults_show():
    weights = np.zeros((2, 512), np.float32)
    assert not convert(weights, STEPPED).decode().any()
    for fault in (np.nan, np.inf, 1e30):
        weights[1, 300] = fault
        assert not is_finite(convert(weights, STEPPED))


def test_a_model_is_as_close_to_its_floats_as_in_plain_int4(tiny_model, isa):
    folder, tokens = tiny_model("qwen2-256"), tiny.tokens(200)
    with LLM(folder) as stepped, LLM(folder, quantizer="search") as plain:
        encodings = {n.weight.name: n.weight.encoding for n in stepped.plan.graph.of_kind(Linear)}
        exact = LLM(folder, precision="fp32").logits(tokens)
        ours, theirs = (oracle.mean_kl(exact, llm.logits(tokens)) for llm in (stepped, plain))
    assert encodings["model.layers.0.mlp.down_proj.weight"] == STEPPED
    assert encodings["model.layers.0.self_attn.o_proj.weight"] == INT4  # its rows have 480 columns
    assert ours < theirs
