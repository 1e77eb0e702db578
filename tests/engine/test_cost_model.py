"""How much is drafted, on simulated machines."""

import random

import pytest

from finback.engine.speculation.base import DraftToken
from finback.engine.speculation.cost_model import CostModel


def narrow(rows):
    """As with AVX2: three rows wait for memory, and more for arithmetic."""
    return max(1 + 0.05 * rows, 0.3 * rows)


def wide(rows):
    return max(1 + 0.02 * rows, 0.13 * rows)


def settle(cost, streams, chances, guessing=0.0):
    """Returns the drafts a stream that the cost model settles on, and its speed over the best
    possible. The simulated machine's speed drifts, and each step is noisy."""
    model, noise, chosen, pace = CostModel(), random.Random(0), [], 1.0
    for _ in range(1000):
        break_even = model.break_even(streams, len(chances))
        drafts = [
            DraftToken(c, 0, -1) for c, low in zip(chances, break_even, strict=False) if c > low
        ]
        counts = model.choose([drafts] * streams, streams, 256)
        if any(counts):
            model.record_drafting(guessing * max(counts), max(counts))
        pace = pace**0.98 * noise.lognormvariate(0, 0.03)
        seconds = cost(streams + sum(counts)) * pace * noise.lognormvariate(0, 0.08)
        model.record_step(seconds, streams, sum(counts))
        chosen.append(counts)

    def speed(steps):
        tokens = sum(1 + sum(chances[:count]) for counts in steps for count in counts)
        return tokens / sum(cost(streams + sum(c)) + guessing * max(c) for c in steps)

    best = max(speed([[count] * streams]) for count in range(len(chances) + 1))
    return sum(map(sum, chosen[300:])) / 700 / streams, speed(chosen) / best


def chain(rate):
    return [rate**depth for depth in range(1, 13)]


def test_only_as_much_is_drafted_as_pays():
    assert settle(narrow, 1, chain(0.95))[0] > 3 >= settle(narrow, 1, chain(0.5))[0] > 1
    assert settle(narrow, 1, chain(0.02))[0] < 0.5
    assert settle(narrow, 32, chain(0.8))[0] < 0.02
    assert settle(lambda rows: 1 + 0.001 * rows, 32, chain(0.8))[0] > 3
    assert settle(narrow, 1, chain(0.5), guessing=2)[0] < 0.2


@pytest.mark.parametrize("cost", [narrow, wide, lambda rows: rows])
@pytest.mark.parametrize("streams", [1, 3, 16])
def test_it_comes_near_the_best_size_of_a_tree(cost, streams):
    assert settle(cost, streams, [0.5 / (n + 1) for n in range(15)])[1] > 0.95


@pytest.mark.parametrize("cost", [narrow, wide, lambda rows: rows])
@pytest.mark.parametrize("streams", [1, 3, 16])
def test_drafts_that_are_seldom_right_cost_under_three_percent(cost, streams):
    assert settle(cost, streams, chain(0.03))[1] > 0.97
