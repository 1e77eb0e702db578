"""Chooses how many drafts to verify, from their acceptance probabilities and recent step times."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from finback.engine.speculation.base import DraftToken

# A step's first few rows are bound by memory, and later ones by compute. So the cost of a row is
# fitted separately in each of these ranges.
_STARTS = np.array([1, 2, 3, 4, 8])
_WIDTHS = np.append(np.diff(_STARTS), 1 << 20)

_DECAY = 0.997  # of older evidence, at each step
_RECENT = 10  # steps over which the machine's speed and the context's length count as steady
_PRIOR_WEIGHT = 1.0
_FIXED_ROWS = 14  # the prior: one more row costs 1 / (2 * rows + this) of a step
_OUTLIER = 2.0  # times the usual, beyond which a step was held up by something else
_REFIT = 8  # steps
# Steps of one size show nothing about the cost of a row. So every _TRIAL steps, and more often at
# first, a step verifies twice or half as many drafts as seems best.
_TRIAL, _EARLY_TRIAL, _EARLY_STEPS = 32, 4, 48


class _StepTimes:
    """Predicts a step's time from its number of rows, by a least-squares fit.

    Both the time and the rows are taken relative to those of recent steps.
    """

    def __init__(self) -> None:
        self.steps, self._intercept = 0, 0.0
        self._means = np.zeros(len(_STARTS) + 1)  # of the rows in each range, then the seconds
        self._products = np.zeros((len(self._means),) * 2)
        self._slopes = [0.0] * len(_STARTS)

    def add(self, rows: int, seconds: float) -> None:
        if self.steps:
            if seconds * _OUTLIER**2 < (usual := self.at(rows)):  # all so far was a cold start
                self.steps, self._products = 0, self._products * 0
            seconds = min(seconds, _OUTLIER * usual)
        self.steps += 1
        change = np.array([*_spread(rows), seconds]) - self._means
        self._means += change / min(self.steps, _RECENT)
        if self.steps > 1:
            self._products = self._products * _DECAY + change[:, None] * change
        if self.steps % _REFIT == 0 or self.steps < 4 * _REFIT:
            self._fit()
        *spread, mean = self._means.tolist()
        self._intercept = mean - sum(map(float.__mul__, spread, self._slopes))

    def at(self, rows: int) -> float:
        return max(self._intercept + sum(map(float.__mul__, _spread(rows), self._slopes)), 1e-9)

    def further(self, rows: int, count: int) -> list[float]:
        """Returns the seconds that each of `count` further rows would add to a step."""
        return [self._slopes[_range_of(row)] for row in range(rows, rows + count)]

    def is_trial(self, *, more: bool) -> bool:
        period = _EARLY_TRIAL if self.steps < _EARLY_STEPS else _TRIAL
        return self.steps % (2 * period) == (period if more else 0)

    def _fit(self) -> None:
        rows, seconds = 1 + self._means[:-1].sum(), self._means[-1]
        prior = _PRIOR_WEIGHT * seconds / (2 * rows + _FIXED_ROWS)
        squares = self._products[:-1, :-1] + _PRIOR_WEIGHT * np.eye(len(_STARTS))
        slopes = np.linalg.solve(squares, self._products[:-1, -1] + prior)
        self._slopes = slopes.clip(0, seconds / rows).tolist()  # between free and proportional


@cache
def _spread(rows: int) -> list[float]:
    """Returns how many of the rows after the first lie in each range of _STARTS."""
    return list(map(float, (rows - _STARTS).clip(0, _WIDTHS)))


@cache
def _range_of(rows: int) -> int:
    return int(np.searchsorted(_STARTS, rows, "right")) - 1


class CostModel:
    def __init__(self) -> None:
        self._times: defaultdict[int, _StepTimes] = defaultdict(_StepTimes)  # by the batch's size
        self._drafting_seconds = 0.0  # the drafter's seconds for each token of depth

    def step_seconds(self, rows: int) -> float:
        return self._times[rows.bit_length()].at(rows)

    def break_even(self, rows: int, max_drafts: int) -> list[float]:
        """Returns the break-even acceptance probability of each further draft token."""
        if not (times := self._times[rows.bit_length()]).steps:
            return []
        speed = rows / times.at(rows) * (0.4 if times.is_trial(more=True) else 1)
        costs = times.further(rows, max_drafts)
        return [cost * speed for cost in accumulate(costs[::-1], min)][::-1]

    def choose(self, proposals: Sequence[Sequence[DraftToken]], rows: int, room: int) -> list[int]:
        """Returns how many drafts of each proposal to verify, for the most tokens a second."""
        counts, times = [0] * len(proposals), self._times[rows.bit_length()]
        drafts = ((draft.probability, i) for i, own in enumerate(proposals) for draft in own)
        ranked = sorted(drafts, reverse=True)[:room]
        tokens, seconds, deepest = float(rows), times.at(rows), 0
        best, taken = tokens / seconds, 0
        for extra, cost in enumerate(times.further(rows, len(ranked))):
            probability, index = ranked[extra]
            counts[index] += 1
            tokens, seconds, deepest = (
                tokens + probability,
                seconds + cost,
                max(deepest, counts[index]),
            )
            if (speed := tokens / (seconds + deepest * self._drafting_seconds)) > best:
                best, taken = speed, extra + 1
        if times.is_trial(more=True):
            taken += 1 + taken
        elif times.is_trial(more=False):
            taken //= 2
        for _, index in ranked[taken:]:
            counts[index] -= 1
        return counts

    def record_step(self, seconds: float, rows: int, drafts: int) -> None:
        self._times[rows.bit_length()].add(rows + drafts, seconds)
        self._drafting_seconds *= 0.99

    def record_drafting(self, seconds: float, depth: int) -> None:
        self._drafting_seconds += (seconds / depth - self._drafting_seconds) / 4
