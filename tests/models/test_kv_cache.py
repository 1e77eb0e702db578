"""Measures the quality that each dtype of KV cache loses."""

import numpy as np
import pytest
from support import oracle, shared, tiny

from finback import LLM, InputError, machine
from finback.graph.ops import Attention
from finback.graph.passes import kv_cache
from finback.runners.native import backend, lowering

BOUND = 0.012


def cost(folder, tokens, runner, divergence=oracle.mean_kl, dtype="fp8"):
    """Returns the KL divergence that a KV cache adds, its size relative to fp16, and the graph."""
    options = {"precision": "fp16", "runner": runner}
    with (
        LLM(folder, **options, kv_cache_dtype="fp16") as wide,
        LLM(folder, **options, kv_cache_dtype=dtype) as narrow,
    ):
        kl = divergence(wide.logits(tokens), narrow.logits(tokens))
        share = narrow.plan.size.kv_per_token / wide.plan.size.kv_per_token
        print(f"{dtype}: KL {kl:.5f} at {share:.2f} of the bytes")
        return kl, share, narrow.plan.graph


@pytest.mark.slow
def test_on_real_weights(smollm, runner):
    tokens = LLM(smollm, lazy=True).tokenizer.encode(shared.gsm8k())[:512]
    kl, share, _ = cost(smollm, tokens, runner)
    assert 0 < kl <= BOUND
    assert share == 0.5


def test_a_latent_cache_halves(deepseek, runner):
    kl, share, _ = cost(deepseek(), tiny.tokens(300), runner, oracle.median_kl)
    assert 0 < kl <= BOUND
    assert share == 0.5


@pytest.fixture(scope="module")
def biased(smollm, tmp_path_factory):
    """SmolLM2 as a Qwen2, with key biases in the hundreds in its first and last layers. As in the
    distills, they lie in the channels that turn slowest."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("biased")
    for file in smollm.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    tiny.edit_json(folder / "config.json", model_type="qwen2")
    tensors = load_file(smollm / "model.safetensors")
    for layer in range(30):
        for name, size in (("q", 576), ("k", 192), ("v", 192)):
            bias = torch.zeros(size // 64, 64)
            if name == "k" and layer in (0, 29):
                bias[:, [30, 31, 62, 63]] = torch.tensor([150.0, 400, -250, -300])
            tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = bias.flatten()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("runner", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_layers_with_large_key_biases_stay_wide(biased, runner):
    tokens = LLM(biased, lazy=True).tokenizer.encode(shared.gsm8k())[:512]
    kl, share, graph = cost(biased, tokens, runner)
    assert [i for i, node in enumerate(graph.of_kind(Attention)) if not node.dtype] == [0, 29]
    assert kl <= BOUND
    assert share == 32 / 60


@pytest.fixture
def text(smollm, monkeypatch):
    """Tokens of GSM8K. The fixture also makes the `auto` KV cache int16 on any CPU."""
    monkeypatch.setattr(backend, "_FAST_INT16", (machine.instruction_set(),))
    return LLM(smollm, lazy=True).tokenizer.encode(shared.gsm8k())[:512]


def test_integer_caches_on_real_weights(smollm, text):
    (int16, *_), (int8, share, _) = (
        cost(smollm, text, "native", dtype=t) for t in ("auto", "int8")
    )
    assert 0 < int16 < BOUND / 200 and int16 < int8 < BOUND / 8
    assert share == 68 / 128


@pytest.mark.slow
def test_integer_caches_under_large_key_biases(biased, text, monkeypatch):
    kl, _, graph = cost(biased, text, "native", dtype="int8")
    assert [i for i, node in enumerate(graph.of_kind(Attention)) if node.dtype == "int16"] == [
        0,
        29,
    ]
    assert kl < BOUND / 8

    def from_exact():
        return oracle.mean_kl(exact, LLM(biased, precision="fp16").logits(text))

    exact = LLM(biased, precision="fp32").logits(text)
    fp16 = oracle.mean_kl(exact, LLM(biased, precision="fp16", kv_cache_dtype="fp16").logits(text))
    balanced = from_exact()
    monkeypatch.setattr(lowering, "key_factors", lambda *_: np.ones(1))
    print(f"From fp32: fp16 {fp16:.6f}, int16 {balanced:.6f}, unbalanced {from_exact():.6f}")
    assert balanced < min(fp16, from_exact())


def test_int8_is_refused_where_no_kernel_reads_it(tiny_model, deepseek):
    with pytest.raises(InputError, match="Only the native runner has an int8 cache"):
        LLM(tiny_model("qwen2"), runner="torch", kv_cache_dtype="int8")
    with pytest.raises(InputError, match="Latent attention has no int8 cache"):
        LLM(deepseek(), kv_cache_dtype="int8")


def test_such_biases_would_break_a_plain_fp8_cache(biased, monkeypatch):
    monkeypatch.setattr(kv_cache, "_TOLERATED", float("inf"))
    tokens = LLM(biased, lazy=True).tokenizer.encode(shared.gsm8k())[:512]
    assert cost(biased, tokens, "native")[0] > 2 * BOUND
