import os
import time

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file
from support import tiny

from finback import LLM, FinbackError, SamplingParams, machine
from finback.runners.base import NO_INTS, Batch
from finback.runners.native.fusion import fused

TOKENS = tiny.tokens(12)


def test_a_layer_is_five_steps(llm):
    # Around the layers: the embedding, its norm, narrowing to the wanted rows, and the head.
    assert len(fused(llm.config.graph()).nodes) == 5 * llm.config.num_hidden_layers + 4


@pytest.fixture
def head_only(folder):
    """A model whose layers add nothing, and its exact logits for TOKENS."""

    def silence(tensors):
        for name, tensor in tensors.items():
            tensor *= not name.endswith(("o_proj.weight", "down_proj.weight"))

    tiny.edit_weights(folder, silence)
    tensors = load_file(folder / "model.safetensors")
    x = tensors["model.embed_tokens.weight"][TOKENS]
    x = x / np.sqrt((x**2).mean(1, keepdims=True)) * tensors["model.norm.weight"]
    return LLM(folder), (x @ tensors["lm_head.weight"].T)[:, : tiny.TOKENS]


def test_the_best_logits_of_an_int4_head_have_8_bits(head_only):
    llm, exact = head_only
    errors = np.abs(llm.logits(TOKENS)[:, : tiny.TOKENS] - exact)
    worst_first = np.take_along_axis(errors, np.argsort(exact), 1)
    assert worst_first[:, -150:].max() < 0.06 < worst_first[:, :150].mean()


def test_those_best_are_chosen_after_the_bias(head_only):
    llm, exact = head_only
    for token in np.argsort(exact[-1])[:20].tolist():
        params = SamplingParams(max_tokens=1, logprobs=1, logit_bias={token: 100})
        [said] = llm.generate([TOKENS], params)[0].logprobs
        [(best, best_logprob)] = said.top.items()
        wanted = exact[-1, token] - exact[-1, best]
        assert said.logprob - best_logprob == pytest.approx(wanted, abs=0.06)


@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_an_overflow_is_an_error_and_harms_no_later_request(folder, precision):
    def overflow_on_token_7(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = np.arange(523) == 7
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60000

    tiny.edit_weights(folder, overflow_on_token_7)
    llm = LLM(folder, precision=precision, kv_cache_dtype="fp16", enable_prefix_caching=False)
    before = llm.logits([1, 2])
    with pytest.raises(FinbackError, match="not finite"):
        llm.generate([[1, 2, 7, 7, 3]])
    assert np.array_equal(llm.logits([1, 2]), before)
    scaled = LLM(folder, precision=precision, kv_cache_dtype="int8")
    assert np.isfinite(scaled.logits([1, 2, 7, 7, 3])).all()


def test_idle_threads_sleep_and_wake(folder):
    llm = LLM(folder, threads=4)
    pool, first = llm.load().runner.pool, llm.logits(TOKENS)
    for _ in range(1000):
        if pool.sleeping < 3:
            time.sleep(0.01)
    assert pool.sleeping == 3
    assert np.array_equal(llm.logits(TOKENS), first)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tokens", [523], "token is outside"),
        ("pages", [10**6], "page is outside"),
        ("positions", [32], "position has no page"),
        ("positions", [-1], "position has no page"),
        ("row_starts", [0, 2], "arrays disagree"),
    ],
)
def test_a_bad_batch_never_reaches_the_kernels(folder, field, value, message):
    arrays = {"tokens": [1], "positions": [0], "pages": [0], "row_starts": [0, 1]}
    arrays |= {"page_starts": [0, 1], field: value}
    arrays = {name: np.array(values, np.int32) for name, values in arrays.items()}
    batch = Batch(page_tables=[arrays.pop("pages")], logit_rows=NO_INTS, **arrays)
    with LLM(folder) as llm, pytest.raises(ValueError, match=message):
        llm.load().runner.submit(batch)


@pytest.mark.skipif(len(machine.numa_nodes()) != 1, reason="needs Linux, and one real node")
def test_on_two_numa_nodes_threads_are_pinned_and_each_one_s_weights_moved(folder, monkeypatch):
    """The second node does not exist, so only the first one's share can arrive."""
    [(node, cpus)], tokens = machine.numa_nodes().items(), tiny.tokens(20)
    wanted, nodes = LLM(folder).logits(tokens), {node: {min(cpus)}, node + 1: {max(cpus)}}
    monkeypatch.setattr(machine, "numa_nodes", lambda: nodes)
    before = {thread.id for thread in psutil.Process().threads()}
    with LLM(folder, threads=6, method="none") as llm:
        started = {thread.id for thread in psutil.Process().threads()} - before
        assert {max(cpus)} in map(os.sched_getaffinity, started)
        assert np.array_equal(llm.logits(tokens), wanted)
        half, whole = (llm.load().runner.place(each) for each in (nodes, {node: cpus}))
        assert whole == 0 or 0.3 < half / whole < 0.7  # a container may forbid moving pages
