"""Sampling on the device: the kernel, plain PyTorch and the C++ sampler all agree."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle
from support.batches import draw

from finback.runners import base
from finback.runners.torch.sampler import TorchSampler

WIDTH, VOCABULARY = 4224, 4200  # three of the kernel's chunks


@pytest.fixture(scope="module", params=["plain", "kernels"])
def sample(request, device):
    def sample(logits, inputs, vocabulary=VOCABULARY, kernels=None):
        chosen = replace(device, kernels=request.param == "kernels" if kernels is None else kernels)
        sampled = torch.zeros(len(inputs), dtype=torch.int32, device=device.place)
        logits = torch.tensor(logits, dtype=torch.float32, device=device.place)
        sampler = TorchSampler(chosen, vocabulary, sampled)
        results = sampler.start(logits.__getitem__, inputs)()
        assert sampled.tolist() == [each.token for each in results]
        return results

    return sample


tokens = st.integers(0, 30)  # which the logits favour
inputs = st.builds(
    draw,
    position=st.integers(0, 10**5),
    history=st.lists(tokens, max_size=20),
    prompt_length=st.integers(0, 10),
    banned=st.lists(tokens, max_size=3),
    seed=st.integers(0, 2**64 - 1),
    temperature=st.sampled_from([0, 1e-6, 0.6, 1, 3]),
    top_k=st.sampled_from([0, 0, 1, 7, 10**6]),
    top_p=st.sampled_from([1, 0.95, 0.3, 1e-6]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    presence_penalty=st.sampled_from([0, 1.5]),
    frequency_penalty=st.sampled_from([0, -0.7]),
    logit_bias=st.dictionaries(tokens, st.integers(-5, 5)).map(lambda d: tuple(d.items())),
    logprobs=st.sampled_from([None, 0, 4]),
    logprobs_after_penalties=st.booleans(),
)


@settings(max_examples=30)
@given(
    inputs=st.lists(inputs, min_size=1, max_size=6),
    seed=st.integers(0, 99),
    masked=st.booleans(),
)
def test_draws_are_those_of_the_cpu(sample, inputs, seed, masked):
    core = pytest.importorskip("finback._core")
    from finback.runners.sampler import CpuSampler

    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (len(inputs), WIDTH)).astype(np.float32)
    logits[:, :31] += 5
    logits[:, VOCABULARY:] = 50
    inputs[0].mask = random.integers(-(2**31), 2**31, WIDTH // 32, np.int32) if masked else None
    cpu = CpuSampler.alone(core.Pool(1), len(inputs), WIDTH, VOCABULARY)
    cpu.logits[:] = logits
    for ours, theirs in zip(sample(logits, inputs), cpu.sample(inputs), strict=True):
        assert ours.token == theirs.token and np.array_equal(ours.logits, theirs.logits)
        assert (ours.logprobs is None) == (theirs.logprobs is None)
        if ours.logprobs:
            assert ours.logprobs.logprob == pytest.approx(theirs.logprobs.logprob, abs=1e-4)
            assert list(ours.logprobs.top) == list(theirs.logprobs.top)
            assert ours.logprobs.top == pytest.approx(theirs.logprobs.top, abs=1e-4)


@pytest.mark.parametrize("sample", ["kernels"], indirect=True)
def test_the_kernel_over_a_large_flat_vocabulary(sample, device):
    size, count = (151_665, 130) if device.is_gpu else (17_001, 8)
    logits = np.random.default_rng(0).normal(0, 0.5, (count, size + 7))
    limits = [{}, {"top_p": 0.2}, {"min_p": 0.3}, {"top_p": 0.9, "top_k": 500}]
    each = [draw(position=i, temperature=0.8, seed=3, **limits[i % 4]) for i in range(count)]
    ours, plain = (sample(logits, each, vocabulary=size, kernels=k) for k in (True, False))
    assert [sampled.token for sampled in ours] == [sampled.token for sampled in plain]


def test_of_equal_scores_the_lowest_tokens_count(sample):
    each = [draw(), *(draw(position=i, temperature=1, top_k=2) for i in range(12))]
    logits = np.zeros((len(each), WIDTH))
    logits[:, [2100, 2101, 4100]] = 1
    greedy, *rest = (sampled.token for sampled in sample(logits, each))
    assert greedy == 2100 and set(rest) == {2100, 2101}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fault_is_one_rows_own(sample):
    logits = np.zeros((5, WIDTH))
    logits[:3, 4100], logits[4, 9] = [np.nan, np.inf, -np.inf], 99
    each = [draw(temperature=1, top_p=0.9, logprobs=1) for _ in range(5)]
    each[3].mask = np.zeros(WIDTH // 32, np.int32)
    results = sample(logits, each)
    assert [sampled.fault for sampled in results] == [base.NOT_FINITE] * 3 + [
        base.NOTHING_ALLOWED,
        None,
    ]
    assert results[4].token == 9


def test_a_given_token_is_reported_with_its_own_logprob(sample):
    logits = np.random.default_rng(0).normal(0, 2, (3, WIDTH)).astype(np.float32)
    exact, second = oracle.log_softmax(logits[:, :VOCABULARY]), logits[1, :VOCABULARY].argsort()[-2]
    each = [draw(given=0, logprobs=0), draw(given=second, logprobs=2), draw()]
    first, among_top, free = sample(logits, each)
    assert (first.token, first.logprobs.logprob) == (0, pytest.approx(exact[0, 0], abs=1e-5))
    assert among_top.logprobs.logprob == among_top.logprobs.top[second]
    assert free.token == exact[2].argmax()


@pytest.mark.parametrize("sample", ["plain"], indirect=True)
def test_more_draws_than_are_made_at_once(sample):
    each = [draw(mask=np.array([1 << 4], np.int32) if row == 129 else None) for row in range(131)]
    results = sample(np.eye(20)[np.arange(131) % 20], each, vocabulary=20)
    assert [sampled.token for sampled in results] == [4 if i == 129 else i % 20 for i in range(131)]
