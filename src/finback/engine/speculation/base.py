"""What a drafter is."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finback.engine.batching import Span
from finback.engine.request import Request
from finback.runners.base import NO_INTS, SamplerInput, Sampling

_DECAY = 0.99  # of older evidence, at each step
_PRIOR_WEIGHT = 2.0  # in drafts


@dataclass(slots=True)
class DraftToken:
    chance: float  # that it is accepted, with all that lead to it
    token: int | None  # a model finds it only once it is known to be wanted
    parent: int  # as in a DraftTree


# A request's drafts, and the tokens that it then got.
Outcome = tuple[Sequence[DraftToken], Sequence[int]]


class Accepted(NamedTuple):
    """A sequence's rows in a pass, without those of rejected drafts."""

    request: Request
    span: Span
    first_row: int


class Drafter(ABC):
    """It is called on the engine's thread."""

    @abstractmethod
    def propose(self, request: Request, floors: Sequence[float]) -> list[DraftToken]:
        """Drafts of the request's next tokens, the likeliest first. It is asked at every step.
        There is a floor for each that it may make: with less of a chance, that would not pay."""

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:  # noqa: B027
        """Finds the tokens of these drafts. It may stop short of a request's last ones."""

    def follow(self, kept: Sequence[Accepted], copies: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Called after each pass of the model, before any of its pages is used again."""

    def review(self, outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        """Called after each step. Drafts that were not verified are evidence too."""

    def forget(self, request: Request) -> None:  # noqa: B027
        """The request has ended, or has lost its pages."""

    def close(self) -> None:  # noqa: B027
        pass


class ChainDrafter(Drafter):
    """A model, whose drafts' chances are the recent acceptance rates at their depths. A rate that
    is no longer measured decays to an optimistic prior, and so is tried again in time."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._right: defaultdict[int, float] = defaultdict(float)
        self._tried: defaultdict[int, float] = defaultdict(float)

    def chain(self, length: int) -> list[DraftToken]:
        drafts, chance = [], 1.0
        for depth in range(length):
            right = self._right[depth] + _PRIOR_WEIGHT * self._prior
            chance *= right / (self._tried[depth] + _PRIOR_WEIGHT)
            drafts.append(DraftToken(chance, None, depth - 1))
        return drafts

    def review(self, outcomes: Sequence[Outcome]) -> None:
        for evidence in (self._right, self._tried):
            for depth in evidence:
                evidence[depth] *= _DECAY
        for drafts, tokens in outcomes:
            for depth, (draft, token) in enumerate(zip(drafts, tokens, strict=False)):
                self._right[depth] += draft.token == token
                self._tried[depth] += draft.token is not None


def draft_sampler_input(request: Request, row: int, position: int) -> SamplerInput:
    """With the noise that the model will have there, so the two agree as often as they can."""
    own = request.sampling
    sampling = Sampling(own.temperature, own.top_k, own.top_p, own.min_p, seed=own.seed)
    return SamplerInput(row, position, sampling, NO_INTS, 0, NO_INTS)
