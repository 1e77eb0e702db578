"""Experts that do not all fit in memory are read from disk, which changes no result."""

import numpy as np
import pytest
from support import tiny

from finback import LLM, SamplingParams, machine
from finback.runners.native import backend
from finback.runners.native.lowering import Program
from finback.runners.native.packed import PackedCopy

PARAMS = SamplingParams(seed=0, max_tokens=30, ignore_eos=True, logprobs=2)
PROMPTS = [tiny.tokens(length, length) for length in (1, 9, 70)]


def replies(llm):
    together, alone = llm.generate(PROMPTS, PARAMS), llm.generate([[7]], PARAMS)
    return [reply.logprobs for reply in together + alone]


@pytest.mark.parametrize("unbuffered", [True, False])
@pytest.mark.parametrize("experts", [1, 4, 9])
@pytest.mark.parametrize("name", ["qwen3-moe-even", "gpt-oss"])
def test_a_cache_of_any_size_gives_the_same_bits(
    tiny_model, monkeypatch, name, experts, unbuffered
):
    with LLM(tiny_model(name), threads=3) as whole:
        wanted, size, config = replies(whole), whole.plan.size, whole.config
    each = size.experts // (6 * config.num_hidden_layers)
    monkeypatch.setattr(backend, "_expert_cache_bytes", lambda _: experts * (2 * each + 8192))
    if not unbuffered:
        monkeypatch.setattr(PackedCopy, "open_unbuffered", lambda _: -1)
    with LLM(tiny_model(name), threads=3) as llm:
        assert replies(llm) == wanted
        assert np.any(llm.load().runner._program._borrowed[-1])  # the cache's memory


def test_the_cache_is_used_only_where_memory_is_short_and_stays_within_it(deepseek, monkeypatch):
    sizes, cache_experts = [], Program.cache_experts
    monkeypatch.setattr(
        Program, "cache_experts", lambda *given: sizes.append(given[-1]) or cache_experts(*given)
    )
    with LLM(deepseek(), precision="fp32", method="ngram") as whole:
        wanted, size = replies(whole), whole.plan.size
    assert not sizes
    memory = size.weights + size.overhead - size.experts // 8
    monkeypatch.setattr(machine, "available_memory", lambda: memory)
    with LLM(deepseek(), precision="fp32", kv_cache_memory=128 * size.kv_per_token) as llm:
        assert replies(llm) == wanted
        assert llm.plan.held_memory - size.experts + sizes[0] <= memory
