"""How much drafting pays, from what has lately been accepted and what steps have lately cost.

Whatever is no longer measured drifts back to a hopeful prior, and so is tried again in time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from finback.engine.drafting.base import Guess, Kind

_MEMORY = 0.99  # what a step leaves of older evidence
_PRIOR_WEIGHT = 2.0  # in guesses
_FIXED_ROWS = 6  # the hope: a step costs as much as twice its rows, and so many more, would add
_OUTLIER = 2.0  # times the usual, beyond which a step was held up by something else


@dataclass
class _Line:
    """Seconds against rows, by least squares that forget."""

    weight: float = 0.0
    rows: float = 0.0
    seconds: float = 0.0
    variance: float = 0.0
    covariance: float = 0.0

    def add(self, rows: int, seconds: float) -> None:
        if self.weight:
            if seconds * _OUTLIER**2 < self.at(rows):  # all so far was a cold start
                self.weight = self.variance = self.covariance = 0.0
            seconds = min(seconds, _OUTLIER * self.at(rows))
        self.weight = self.weight * _MEMORY + 1
        distance = rows - self.rows
        self.rows += distance / self.weight
        self.seconds += (seconds - self.seconds) / self.weight
        self.variance = self.variance * _MEMORY + distance * (rows - self.rows)
        self.covariance = self.covariance * _MEMORY + distance * (seconds - self.seconds)

    def at(self, rows: int) -> float:
        prior = self.seconds / (2 * self.rows + _FIXED_ROWS)
        slope = (self.covariance + _PRIOR_WEIGHT * prior) / (self.variance + _PRIOR_WEIGHT)
        slope = min(max(slope, 0), self.seconds / self.rows)  # from free to in proportion
        return self.seconds + slope * (rows - self.rows)


class Economy:
    def __init__(self) -> None:
        self._right: defaultdict[Kind, float] = defaultdict(float)
        self._tried: defaultdict[Kind, float] = defaultdict(float)
        self._lines: defaultdict[int, _Line] = defaultdict(_Line)  # by the size of the batch
        self._guessing = 0.0  # the drafter's seconds for each token of depth

    def choose(self, offers: Sequence[Sequence[Guess]], rows: int, room: int) -> list[int]:
        """How many of each offer to check, beside so many rows, for the most tokens a second."""
        counts, line = [0] * len(offers), self._lines[rows.bit_length()]
        if not line.weight:
            return counts
        chances = []
        for index, guesses in enumerate(offers):
            chance = 1.0
            for guess in guesses:
                chance *= self._rate(guess.kind)
                chances.append((chance, index))
        chances.sort(key=lambda entry: -entry[0])

        best, taken, tokens, deepest = rows / line.at(rows), 0, float(rows), 0
        for extra, (chance, index) in enumerate(chances[:room], 1):
            counts[index] += 1
            tokens, deepest = tokens + chance, max(deepest, counts[index])
            if (speed := tokens / (line.at(rows + extra) + deepest * self._guessing)) > best:
                best, taken = speed, extra
        for _, index in chances[taken:room]:
            counts[index] -= 1
        return counts

    def judge(self, kind: Kind, right: bool) -> None:
        self._right[kind] += right
        self._tried[kind] += 1

    def step_took(self, seconds: float, rows: int, drafts: int) -> None:
        self._lines[rows.bit_length()].add(rows + drafts, seconds)
        self._guessing *= _MEMORY
        for evidence in (self._right, self._tried):
            for kind in evidence:
                evidence[kind] *= _MEMORY

    def guessing_took(self, seconds: float, depth: int) -> None:
        self._guessing += (seconds / depth - self._guessing) / 4

    def _rate(self, kind: Kind) -> float:
        return (self._right[kind] + _PRIOR_WEIGHT * kind.prior) / (
            self._tried[kind] + _PRIOR_WEIGHT
        )
