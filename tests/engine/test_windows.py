"""The sliding-window cache group: on a runner that only stores tokens, and then on models."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.token_runner import PAGE, Rig, jobs, run_and_check

from finback import LLM, SamplingParams
from finback.engine.speculation.ngram import NgramDrafter
from finback.engine.speculation.speculator import Speculator
from finback.hub.locate import open_config
from finback.loading.plan import plan as plan_of
from finback.options import LoadOptions
from finback.runners.plan import Hardware

long_jobs = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=30), st.integers(1, 50))


@pytest.mark.parametrize("mode", ["plain", "overlapped", "trees", "overlapped trees"])
def test_every_row_finds_its_window(drafts_at_times, mode):
    seen = []

    @settings(max_examples=100)
    @given(
        waves=st.lists(st.lists(jobs | long_jobs, min_size=1, max_size=4), min_size=1, max_size=4),
        pages=st.integers(24, 60),
        rows=st.integers(1, 30),
        keep=st.integers(0, 60),
        window=st.integers(1, 13),
        extra=st.integers(0, 20),
    )
    def check(waves, pages, rows, keep, window, extra):
        drafts = Speculator(NgramDrafter(branches=True), 9) if "trees" in mode else None
        rig = Rig(pages, rows, keep=keep, speculator=drafts, window=window, extra=extra)
        rig.runner.overlaps, earlier, spare = "overlapped" in mode, [], rig.pages.groups[1].spare
        for wave in waves:  # later waves go on from earlier replies, or from a part of them
            wave = [*wave, *((tokens[:end], 4) for tokens in earlier for end in (9, 18, 70))]
            requests = run_and_check(rig, wave)
            earlier = [list(request.tokens) for request in requests[:2]]
            assert (rig.pages.usage, rig.pages.groups[1].spare) == (0, spare)
            hits = sum(request.cached_tokens > window + PAGE for request in requests)
            seen.append((hits, rig.engine.scheduler.preemptions, rig.runner.moves))
        rig.engine.close()

    check()
    hits, preemptions, moves = np.sum(seen, 0)
    assert hits > 20 and preemptions > 20 and (moves > 100) == ("trees" in mode)


def test_a_long_reply_keeps_its_window_and_its_prompts():
    rig = Rig(1000, keep=1000, window=8, extra=900)
    prompt = list(range(10, 40))
    reply = list(rig.run(rig.request(prompt, 2000)).tokens)
    assert rig.pages.allocator.touched > 500 and rig.pages.groups[1].allocator.touched < 22
    lengths = {len(reply) - 1: len(reply) - 1, 2010: 2010, 1000: 32, 30: 30, 13: 13}
    for common, cached in lengths.items():
        assert rig.run(rig.request([*reply[:common], 99], 1)).cached_tokens == cached
    rig.engine.close()


@pytest.mark.parametrize("name", ["gpt-oss", "phi3"])
def test_a_context_fits_where_all_its_positions_would_not(tiny_model, eager_drafts, name):
    folder, prompt = tiny_model(name), tiny.tokens(30) * 25
    each = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=1)
    beams = SamplingParams(num_beams=3, num_return_sequences=3, max_tokens=40, ignore_eos=True)
    options = {"max_num_batched_tokens": 64, "precision": "int8"}
    # With steps as long as the context, window pages would save nothing.
    with LLM(folder, method="none", **options | {"max_num_batched_tokens": 1024}) as whole:
        assert not whole.plan.cache_specs
        wanted = whole.generate([prompt, prompt[:90]], [each, beams])
    memory = 500 * whole.plan.size.kv_per_token
    with LLM(folder, kv_cache_memory=memory, **options) as llm:
        plan, (reply, best) = llm.plan, llm.generate([prompt, prompt[:90]], [each, beams])
        sliding = llm.load().runner._program.caches[1]
    assert [len(cache) for cache in sliding] == [plan.cache_specs[0].page_count] * 2
    assert plan.context == 1024 and plan.cache_bytes(plan.page_count * 32) <= memory
    assert reply.logprobs == wanted[0].logprobs and reply.timings.drafted_tokens
    ours, theirs = ([b.token_ids for b in (r, *r.alternatives)] for r in (best, wanted[1]))
    assert ours == theirs


def test_a_plan_counts_only_the_window():
    memory = 4 << 30
    options = LoadOptions(kv_cache_memory=memory)
    plan = plan_of(open_config("gpt-oss-20b", options), options, Hardware("avx2", 1 << 40, 1))
    assert plan.size.kv_per_token * plan.context > memory >= plan.cache_bytes(plan.cache_tokens)
    assert plan.context == 131072
    assert plan.size.kv_read(1000) == 12 * 2 * (512 * 2 + 8 * 4) * (1000 + 128)
