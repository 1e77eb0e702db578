"""Requests of every kind crowd a small cache while others come and are cancelled."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.server import until
from support.workout import SCHEMA

from finback import LLM, SamplingParams

KINDS = [
    {"temperature": 1, "ignore_eos": True},
    {"num_beams": 9, "num_return_sequences": 2, "max_tokens": 4},
    {"json_schema": SCHEMA},
    {"prompt_logprobs": 1},
    {"votes": 3, "choice": ["y", "n"]},
    {"no_repeat_ngram_size": 2, "min_length": 20},
    {"regex": "[ab]{40}", "presence_penalty": 1},
]
TORCH, MTP = {"runner": "torch", "precision": "fp32"}, {"method": "mtp"}
RANKS = MTP | {"tensor_parallel_size": 2}
slow = pytest.mark.slow


def crowd():
    rng, shared = random.Random(1), tiny.tokens(100)
    for seed in range(3 * len(KINDS)):
        prompt = shared[: rng.choice([1, 31, 32, 33, 64, 100])] + tiny.tokens(seed % 3, seed)
        yield prompt, SamplingParams(**{"max_tokens": 40, "seed": seed} | KINDS[seed % len(KINDS)])


def come_and_go(llm, over):
    rng = random.Random(2)
    for _ in range(40):
        params = SamplingParams(**{"max_tokens": 50} | rng.choice(KINDS))
        with llm.stream("ab " * rng.randrange(1, 30), params):
            over.wait(rng.random() / 50)


@pytest.mark.parametrize(
    ("model", "same", "more"),
    [
        ("ONNX", {"runner": "onnxruntime"}, {}),
        ("ONNX", {}, {"method": "draft"}),
        ("V3 FP8", {"kv_cache_dtype": "fp8"}, MTP | {"enable_prefix_caching": False}),
        pytest.param("V3 FP8", {}, MTP | {"data_parallel_size": 2}, marks=slow),
        pytest.param("V3 FP8", TORCH, RANKS, marks=slow),
        pytest.param("V3 FP8", TORCH, RANKS | {"enable_dp_attention": True}, marks=slow),
    ],
    ids=str,
)
def test_each_says_what_it_says_alone(family, eager_drafts, model, same, more):
    folder, (prompts, params) = family(model)[0], zip(*crowd(), strict=True)
    same = same | {"device": "cpu", "threads": 1}
    with LLM(folder, **same, method="none") as llm:
        alone = [llm.generate([prompt], own)[0].token_ids for prompt, own in crowd()]

    more = more | {"draft_model": folder if more.get("method") == "draft" else None}
    page = 32 * LLM(folder, **same, **more, lazy=True).plan.size.kv_per_token
    small = {"kv_cache_memory": 8 * page, "max_num_batched_tokens": 48}
    with LLM(folder, **same, **more, **small) as llm, ThreadPoolExecutor() as executor:
        others = executor.submit(come_and_go, llm, over := threading.Event())
        together = [reply.token_ids for reply in llm.generate(prompts, params)]
        over.set()
        others.result()
        statuses = llm.load().statuses
        until(lambda: not any(s.cache_usage or s.running or s.waiting for s in statuses()))
        assert any(s.preemptions for s in statuses()) or llm.plan.runner == "onnxruntime"
    assert together == alone
