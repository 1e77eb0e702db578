"""What a drafter is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finback.engine.batching import Span
from finback.engine.request import Request
from finback.runners.base import NO_INTS, SamplerInput, Sampling


class Bucket(NamedTuple):
    """Drafts with about the same acceptance rate, given that those before them were accepted."""

    name: Hashable
    prior: float


@dataclass(slots=True)
class DraftToken:
    bucket: Bucket
    token: int | None = None  # a model finds it only once it is known to be wanted


class Accepted(NamedTuple):
    """A sequence's rows in a pass, without those of rejected drafts."""

    request: Request
    span: Span
    first_row: int


class Drafter(ABC):
    """It is called on the engine's thread."""

    @abstractmethod
    def propose(self, request: Request, most: int) -> list[DraftToken]:
        """Up to `most` drafts of the request's next tokens. It is asked at every step."""

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:  # noqa: B027
        """Finds the tokens of these drafts. It may stop short of a request's last ones."""

    def follow(self, kept: Sequence[Accepted], copies: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Called after each pass of the model, before any of its pages is used again."""

    def forget(self, request: Request) -> None:  # noqa: B027
        """The request has ended, or has lost its pages."""

    def close(self) -> None:  # noqa: B027
        pass


def by_depth(most: int, prior: float) -> list[DraftToken]:
    return [DraftToken(Bucket(depth, prior)) for depth in range(most)]


def draft_sampler_input(request: Request, row: int, position: int) -> SamplerInput:
    """With the noise that the model will have there, so the two agree as often as they can."""
    own = request.sampling
    sampling = Sampling(own.temperature, own.top_k, own.top_p, own.min_p, seed=own.seed)
    return SamplerInput(row, position, sampling, NO_INTS, 0, NO_INTS)
