"""What a drafter is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finback.engine.batching import Span
from finback.engine.request import Request
from finback.runners.base import NO_INTS, Draw, Sampling


class Kind(NamedTuple):
    """Guesses that are about equally often right, given that those before them were."""

    name: Hashable
    prior: float


@dataclass(slots=True)
class Guess:
    kind: Kind
    token: int | None = None  # a model finds it only once it is known to be wanted


class Kept(NamedTuple):
    """Those of a sequence's rows in a pass whose tokens have stood."""

    request: Request
    span: Span
    first_row: int


class Drafter(ABC):
    """It is called on the engine's thread."""

    @abstractmethod
    def offer(self, request: Request, most: int) -> list[Guess]:
        """What it could guess of the request's next tokens. It is asked at every step."""

    def fill(self, wanted: Mapping[Request, Sequence[Guess]]) -> None:  # noqa: B027
        """Finds the tokens of these guesses. It may leave out the last so many of each."""

    def follow(self, kept: Sequence[Kept], copies: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Hears of each pass of the model, before any of its pages is used again."""

    def forget(self, request: Request) -> None:  # noqa: B027
        """The request has ended, or has lost its pages."""

    def close(self) -> None:  # noqa: B027
        pass


def by_depth(most: int, prior: float) -> list[Guess]:
    return [Guess(Kind(depth, prior)) for depth in range(most)]


def guessing_draw(request: Request, row: int, position: int) -> Draw:
    """With the noise that the model will have there, so the two agree as often as they can."""
    own = request.sampling
    sampling = Sampling(own.temperature, own.top_k, own.top_p, own.min_p, seed=own.seed)
    return Draw(row, position, sampling, NO_INTS, 0, NO_INTS)
