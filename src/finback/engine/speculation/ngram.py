"""Drafting with no model: a text goes on as it did the last time that it said the same."""

from array import array
from itertools import cycle, islice

from finback.engine.request import Request
from finback.engine.speculation.base import Bucket, Drafter, DraftToken

_ORDERS = (1, 2, 4)  # the lengths of the runs that are looked up
_LONGEST = 16  # a longer match is no surer
_WINDOW = 8  # if half of so many tokens still line up, a copy has only had a word changed
# By the bit length of the match, where 0 is a copy that has just missed.
_PRIORS = (0.3, 0.25, 0.6, 0.75, 0.88, 0.95)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._texts: dict[Request, _Text] = {}

    def propose(self, request: Request, most: int) -> list[DraftToken]:
        if request not in self._texts:
            self._texts[request] = _Text(request.tokens)
        if (found := self._texts[request].source()) is None:
            return []
        length, source = found
        quoted = source < request.prompt_length
        # A source that runs into the text's end goes on with what it has just copied.
        following = islice(cycle(request.tokens[source : source + most]), most)
        levels = (min(length + depth, _LONGEST).bit_length() for depth in range(most))
        return [
            DraftToken(Bucket((level, quoted), _PRIORS[level]), token)
            for level, token in zip(levels, following, strict=True)
        ]

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


class _Text:
    """Constant time for each new token."""

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._after: dict[int, int] = {}  # by a run's hash, what position last followed it
        self._indexed = 0
        self._distance: int | None = None  # back to the source that is being copied

    def source(self) -> tuple[int, int] | None:
        """How many tokens match, and the position that follows them."""
        end = len(self._tokens)
        for position in range(self._indexed + 1, end):
            self._after.update(dict.fromkeys(self._runs_before(position), position))
        self._indexed = end - 1

        found = {self._after[run] for run in self._runs_before(end) if run in self._after}
        options = [(self._matching(position), False, position) for position in found]
        if self._distance:
            same = self._agreement(end - self._distance, _WINDOW)
            if 2 * sum(same) >= _WINDOW or same[0]:
                length = self._matching(end - self._distance)
                options.append((length, True, end - self._distance))
        if not options:
            self._distance = None
            return None
        # A copy that has just missed is a better bet than one matching token elsewhere.
        length, _, position = max(options, key=lambda o: (max(o[0], o[1]), *o[1:]))
        self._distance = end - position
        return length, position

    def _runs_before(self, position: int) -> list[int]:
        return [hash(tuple(self._tokens[max(0, position - n) : position])) for n in _ORDERS]

    def _agreement(self, position: int, most: int) -> list[bool]:
        """Backwards from that position, and from the end."""
        earlier = self._tokens[max(0, position - most) : position]
        return list(map(int.__eq__, reversed(earlier), reversed(self._tokens)))

    def _matching(self, position: int) -> int:
        return [*self._agreement(position, _LONGEST), False].index(False)
