"""How many drafts to verify, from recent acceptance rates and recent step times.

What is no longer measured decays to an optimistic prior, and so is tried again in time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from finback.engine.speculation.base import Bucket, DraftToken

_DECAY = 0.99  # of older evidence, at each step
_PRIOR_WEIGHT = 2.0  # in drafts
_FIXED_ROWS = 6  # the prior: one more row costs 1 / (2 * rows + this) of a step
_OUTLIER = 2.0  # times the usual, beyond which a step was held up by something else


@dataclass
class _LinearFit:
    """A step's seconds against its rows, by exponentially weighted least squares."""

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
        self.weight = self.weight * _DECAY + 1
        distance = rows - self.rows
        self.rows += distance / self.weight
        self.seconds += (seconds - self.seconds) / self.weight
        self.variance = self.variance * _DECAY + distance * (rows - self.rows)
        self.covariance = self.covariance * _DECAY + distance * (seconds - self.seconds)

    def at(self, rows: int) -> float:
        prior = self.seconds / (2 * self.rows + _FIXED_ROWS)
        slope = (self.covariance + _PRIOR_WEIGHT * prior) / (self.variance + _PRIOR_WEIGHT)
        slope = min(max(slope, 0), self.seconds / self.rows)  # between free and proportional
        return self.seconds + slope * (rows - self.rows)


class CostModel:
    def __init__(self) -> None:
        self._right: defaultdict[Bucket, float] = defaultdict(float)
        self._tried: defaultdict[Bucket, float] = defaultdict(float)
        self._fits: defaultdict[int, _LinearFit] = defaultdict(
            _LinearFit
        )  # by the size of the batch
        self._drafting_seconds = 0.0  # the drafter's seconds for each token of depth

    def choose(self, proposals: Sequence[Sequence[DraftToken]], rows: int, room: int) -> list[int]:
        """How much of each proposal to verify beside these rows, for the most tokens a second."""
        counts, fit = [0] * len(proposals), self._fits[rows.bit_length()]
        if not fit.weight:
            return counts
        chances = []
        for index, proposed in enumerate(proposals):
            chance = 1.0
            for draft in proposed:
                chance *= self._rate(draft.bucket)
                chances.append((chance, index))
        chances.sort(key=lambda entry: -entry[0])

        best, taken, tokens, deepest = rows / fit.at(rows), 0, float(rows), 0
        for extra, (chance, index) in enumerate(chances[:room], 1):
            counts[index] += 1
            tokens, deepest = tokens + chance, max(deepest, counts[index])
            if (speed := tokens / (fit.at(rows + extra) + deepest * self._drafting_seconds)) > best:
                best, taken = speed, extra
        for _, index in chances[taken:room]:
            counts[index] -= 1
        return counts

    def record_draft(self, bucket: Bucket, right: bool) -> None:
        self._right[bucket] += right
        self._tried[bucket] += 1

    def record_step(self, seconds: float, rows: int, drafts: int) -> None:
        self._fits[rows.bit_length()].add(rows + drafts, seconds)
        self._drafting_seconds *= _DECAY
        for evidence in (self._right, self._tried):
            for bucket in evidence:
                evidence[bucket] *= _DECAY

    def record_drafting(self, seconds: float, depth: int) -> None:
        self._drafting_seconds += (seconds / depth - self._drafting_seconds) / 4

    def _rate(self, bucket: Bucket) -> float:
        return (self._right[bucket] + _PRIOR_WEIGHT * bucket.prior) / (
            self._tried[bucket] + _PRIOR_WEIGHT
        )
