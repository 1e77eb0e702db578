"""Same seed, same text: bit for bit, whatever else the engine is doing."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny

from finback import LLM, SamplingParams
from finback.models.footprint import footprint

STEM = tiny.tokens(560)

prompts = st.builds(
    lambda shared, seed, own: STEM[:shared] + tiny.tokens(own, seed),
    st.sampled_from([0, 5, 31, 32, 70, 250, 256, 505]),
    st.integers(1, 2),
    st.integers(1, 40),
)
params = st.builds(
    SamplingParams,
    seed=st.integers(0, 3),
    max_tokens=st.integers(1, 40),
    temperature=st.sampled_from([0, 0.6, 1.2]),
    top_k=st.sampled_from([0, 20]),
    repetition_penalty=st.sampled_from([1, 1.2]),
    frequency_penalty=st.sampled_from([0, 0.3]),
    logprobs=st.just(3),
    ignore_eos=st.just(True),
)
engines = st.fixed_dictionaries(
    {
        "threads": st.integers(1, 5),
        "max_num_batched_tokens": st.sampled_from([3, 17, 64, 100, 600]),
        "max_num_seqs": st.sampled_from([1, 3, 64]),
        "enable_prefix_caching": st.booleans(),
    }
)


@cache
def alone(folder, precision):
    return LLM(folder, precision=precision, threads=1, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("name", "precision"),
    [("qwen2", "int4"), ("qwen3", "int8"), ("llama", "fp16"), ("qwen2", "fp32")],
)
@settings(max_examples=25)
@given(
    requests=st.lists(st.tuples(prompts, params), min_size=1, max_size=6),
    options=engines,
    pages=st.sampled_from([19, 24, 500]),
)
def test_a_reply_depends_on_nothing_but_its_request(
    tiny_model, name, precision, requests, options, pages
):
    reference = alone(tiny_model(name), precision)
    wanted = [reference.generate([prompt], each)[0].logprobs for prompt, each in requests]
    memory = pages * 32 * footprint(reference.deployment.graph).kv_per_token
    with LLM(tiny_model(name), precision=precision, kv_cache_memory=memory, **options) as llm:
        for _ in range(2):  # cold, and then from the cache
            replies = llm.generate(*zip(*requests, strict=True))
            assert [reply.logprobs for reply in replies] == wanted
        assert llm.load().scheduler.pages.held == 0


def test_a_preempted_request_resumes_with_the_same_text(llm, tiny_model):
    batch = [tiny.tokens(20, seed) for seed in range(4)]
    each = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=0)
    memory = 5 * 32 * footprint(llm.deployment.graph).kv_per_token
    cramped = LLM(tiny_model("qwen2"), kv_cache_memory=memory)
    assert [r.logprobs for r in cramped.generate(batch, each)] == [
        r.logprobs for r in llm.generate(batch, each)
    ]
    assert cramped.load().scheduler.preemptions > 0


def test_seeds_matter_and_no_seed_means_a_new_one(llm):
    def say(seed):
        return llm.chat("Hi", SamplingParams(seed=seed, max_tokens=30, ignore_eos=True)).token_ids

    assert say(1) == say(1) == say(1 + 2**64)
    assert say(1) != say(2) and say(None) != say(None)
