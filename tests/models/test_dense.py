"""Compares the logits of dense models with those of transformers."""

import numpy as np
import pytest
from support import oracle, shared, tiny

from finback import LLM, SamplingParams, _core

TOKENS = tiny.tokens(300)  # past one span of attention, and past the scaled ropes' original length
INT8_ACTIVATIONS = 2e-3  # of KL; both integer precisions round their activations alike


@pytest.fixture(params=[*_core.instruction_sets(), "torch"])
def runner(request, monkeypatch):
    """The native runner on each instruction set, and the torch runner."""
    if request.param == "torch":
        return "torch"
    monkeypatch.setenv("FINBACK_ISA", request.param)
    return "native"


@pytest.mark.parametrize(
    "name", [*tiny.CONFIGS, "qwen3-moe", "qwen3-moe-even", "phi4-mini", "gpt-oss"]
)
def test_fp32(tiny_model, runner, name):
    logits = LLM(tiny_model(name), runner=runner, precision="fp32").logits(TOKENS)
    assert oracle.relative_error(logits, oracle.logits(tiny_model(name), TOKENS)) <= 1e-4


@pytest.mark.parametrize("name", ["qwen3", "llama-biased"])
@pytest.mark.parametrize(
    ("precision", "bound"),
    [("fp16", 1e-5), ("bf16", 1e-5), ("int8", INT8_ACTIVATIONS), ("int4", INT8_ACTIVATIONS)],
)
def test_narrower_precisions(tiny_model, tmp_path, runner, name, precision, bound):
    """The reference has the same rounded weights, so only activations and the KV cache differ."""
    if runner == "torch":  # which rounds only the cache
        bound = min(bound, 1e-5)
    llm = LLM(tiny_model(name), runner=runner, precision=precision, quantizer="search")
    rounded = tiny.rounded(tiny_model(name), llm.plan.graph, tmp_path / name)
    assert oracle.mean_kl(oracle.logits(rounded, TOKENS), llm.logits(TOKENS)) < bound


@pytest.mark.parametrize("precision", ["int3", "int5", "int6"])
def test_the_native_runners_own_widths(tiny_model, tmp_path, isa, precision):
    llm = LLM(tiny_model("llama-biased"), precision=precision, quantizer="search")
    rounded = tiny.rounded(tiny_model("llama-biased"), llm.plan.graph, tmp_path / "rounded")
    assert oracle.mean_kl(oracle.logits(rounded, TOKENS), llm.logits(TOKENS)) < INT8_ACTIVATIONS


@pytest.mark.parametrize(("name", "penalty"), [("qwen3", 1.0), ("qwen3", 1.7), ("qwen3-moe", 1.0)])
def test_decoding_gives_the_greedy_tokens_of_transformers(tiny_model, runner, name, penalty):
    folder, prompt = tiny_model(name), TOKENS[:240]
    params = SamplingParams(
        temperature=0, max_tokens=40, ignore_eos=True, repetition_penalty=penalty
    )
    [reply] = LLM(folder, runner=runner, precision="fp32").generate([prompt], params)
    options = {"repetition_penalty": penalty, "suppress_tokens": range(tiny.TOKENS, 523)}
    assert reply.token_ids == oracle.greedy(folder, prompt, 40, **options)


def test_keys_with_huge_biases_survive_fp16(folder, runner):
    def enlarge(tensors):
        for kind in "qk":  # their product is past fp16's range; the slowest pair barely turns
            tensors[f"model.layers.0.self_attn.{kind}_proj.bias"][7::16] = 600

    tiny.edit_weights(folder, enlarge)
    tokens = TOKENS[:1] * 8
    logits = LLM(folder, runner=runner, precision="fp16").logits(tokens)
    assert oracle.mean_kl(oracle.logits(folder, tokens), logits) < 1e-4


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_smollm_in_fp32(smollm, runner):
    llm = LLM(smollm, runner=runner, precision="fp32")
    tokens = llm.tokenizer.encode("The fin whale is the second largest animal on Earth. " * 30)
    assert oracle.relative_error(llm.logits(tokens), oracle.logits(smollm, tokens)) <= 1e-4


@pytest.mark.slow
def test_what_quantising_costs_smollm(smollm):
    tokens = LLM(smollm, lazy=True).tokenizer.encode(shared.gsm8k())
    windows = np.reshape(tokens[:2048], (4, 512))
    exact = oracle.logits(smollm, windows)
    for precision, bound in (("int8", 0.005), ("int4", 0.055)):
        llm = LLM(smollm, precision=precision)
        kl = np.mean(
            [oracle.mean_kl(e, llm.logits(w)) for e, w in zip(exact, windows, strict=True)]
        )
        assert kl <= bound
