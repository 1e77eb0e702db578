"""The C++ sampler, on logits that the test chooses."""

import numpy as np
import pytest
import torch
from support import oracle
from transformers import generation

from finback import _core, machine
from finback.runners.base import NO_INTS, Sampling
from finback.runners.sampler import _settings

LOGITS = np.random.default_rng(0).standard_normal(50).astype(np.float32) * 2


def sample(logits, to_sample=1, *, history=(), prompt=0, mask=NO_INTS, vocabulary=None, **settings):
    """Samples the logits once for each position below `to_sample`."""
    width = -(-len(logits) // 32) * 32
    rows = np.zeros((to_sample, width), np.float32)
    rows[:, : len(logits)] = logits
    activation = _core.Activation(width, rows, None)
    isa, size = machine.instruction_set(), vocabulary or len(logits)
    sampler = _core.Sampler(_core.Pool(2), isa, activation, size, None)
    chosen, past = _settings(Sampling(**settings)), np.array(history, np.int32)
    return sampler.sample(
        [(chosen, position, past, prompt, NO_INTS, mask, -1, -1) for position in range(to_sample)]
    )


def tokens(*args, **kwargs):
    return [token for token, _, _ in sample(*args, **kwargs)]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.95},
        {"temperature": 2.0, "top_p": 0.3},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.5, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
        {"temperature": 1.0, "top_p": 1e-6},
    ],
)
def test_the_distribution_is_that_of_transformers(isa, settings):
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS[None])
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    to_sample = 40_000
    expected = scores.softmax(-1)[0].numpy() * to_sample
    counts = np.bincount(tokens(LOGITS, to_sample, **settings), minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_top_p_is_exact_over_a_large_flat_vocabulary():
    logits = np.random.default_rng(1).standard_normal(151_936).astype(np.float32) * 0.3
    order = np.argsort(-logits)
    ahead = np.empty(len(logits))
    ahead[order] = np.cumsum(np.exp(oracle.log_softmax(logits[order])))
    reached = ahead[tokens(logits, 200, temperature=1.0, top_p=0.5)]
    assert 0.48 < reached.max() <= 0.5001


def gumbel_max(scores, allowed, seed, position):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key = mix(mix(seed) + position)
    uniform = np.array([((mix(key + int(token)) >> 41) + 0.5) / 2**23 for token in allowed])
    return allowed[np.argmax(scores[allowed] - np.log(-np.log(uniform)))]


def test_the_noise_is_the_documented_hash_of_seed_position_and_token():
    wanted = [gumbel_max(LOGITS / 0.8, np.arange(50), 7, position) for position in range(200)]
    assert tokens(LOGITS, 200, temperature=0.8, seed=7) == wanted


@pytest.mark.parametrize("settings", [{"top_p": 0.7}, {"top_k": 40}, {"top_k": 900, "top_p": 0.6}])
def test_a_vocabulary_of_many_slices_draws_as_a_sorted_one_would(settings):
    logits = np.random.default_rng(2).standard_normal(9001).astype(np.float32) * 2
    order = np.argsort(-logits)[: settings.get("top_k")]
    weights = np.exp(oracle.log_softmax(logits[order]))
    nucleus = order[np.cumsum(weights) - weights < settings.get("top_p", 1)]
    # Of an odd number of rows, the last is shared among the threads.
    sampled = sample(logits, 31, temperature=1.0, logprobs=20, **settings)
    assert [token for token, *_ in sampled] == [
        gumbel_max(logits, nucleus, 0, p) for p in range(31)
    ]
    assert all([token for token, _ in top] == order[:20].tolist() for *_, top in sampled)


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({}, 0),
        ({"repetition_penalty": 1.3}, 0),  # once, however often a token came
        ({"repetition_penalty": 2.0}, 3),  # the prompt's tokens too
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 1),  # only the reply's
        ({"frequency_penalty": 0.3}, 0),
        ({"frequency_penalty": 0.4}, 1),  # three times over
        ({"logit_bias": ((2, 3.5), (0, -1.5))}, 2),
    ],
)
def test_penalties_and_bias(settings, winner):
    assert tokens([5, 4, 1, 3], history=[1, 0, 0, 0, 0], prompt=2, **settings) == [winner]


def test_a_negative_logit_is_multiplied_by_the_repetition_penalty():
    assert tokens([-1, -1.5], history=[0], repetition_penalty=2.0) == [1]


def test_padding_rows_are_never_drawn():
    assert set(tokens([0, 0, 0, 50, 50], 100, vocabulary=3, temperature=1.0)) == {0, 1, 2}


def test_masks():
    allowed = np.array([1 << 3, 1 << 8], np.int32)
    assert set(tokens(LOGITS * 0, 50, mask=allowed, temperature=1.0, top_k=10)) == {3, 40}
    assert tokens(LOGITS, mask=allowed * 0) == [_core.NOTHING_ALLOWED]


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_token(isa, fault):
    assert tokens([*LOGITS, fault]) == [_core.NOT_FINITE]


def test_logprobs_are_the_models_own():
    [(token, logprob, top)] = sample(LOGITS, logprobs=3, temperature=0.1, logit_bias=((9, 100),))
    exact = oracle.log_softmax(LOGITS)
    assert (token, logprob) == (9, pytest.approx(exact[9], abs=1e-5))
    assert top == [(t, pytest.approx(exact[t], abs=1e-5)) for t in np.argsort(-exact)[:3]]
