"""The limits that end a thought: tokens, time, loops and the user's request."""

import math
import re
import time
from collections.abc import Callable
from typing import Literal

from finback.generation.loops import LoopDetector

Ending = Literal["model", "budget", "time", "user", "loop", "context", "max_tokens"]

_NEAR = 0.8  # from this share of a limit on, a thought ends with its sentence
_NEAR_TOKENS, _NEAR_SECONDS = 64, 2.0  # but no earlier than this before the limit
_FULL_STOP = re.compile(r"[.!?][\"')*$]*\Z")
_PLAIN_END = re.compile(r"[\n。！？]\Z")  # noqa: RUF001


class ThinkingLimits:
    """Decides when a thought must end: at a limit in tokens or seconds, in a loop, or on demand."""

    def __init__(
        self, tokens: dict[Ending, int], seconds: float | None, loops: LoopDetector | None
    ) -> None:
        """Sets the limits of one thought.

        `tokens` holds the limits on its length, keyed by the reason to report when each is reached.
        """
        self._why: Ending = min(tokens, key=tokens.__getitem__, default="budget")
        self._tokens, self._seconds = tokens.get(self._why, math.inf), seconds
        self._near_tokens = max(_NEAR * self._tokens, self._tokens - _NEAR_TOKENS)
        self._loops = loops
        self._began: float | None = None
        self._must_end: Ending | None = None

    def interrupt(self) -> None:
        """Ends the thought. Thread-safe."""
        self._must_end = self._must_end or "user"

    def note(self, token: int) -> None:
        if self._loops and self._loops.feed(token):
            self._must_end = self._must_end or "loop"

    def due(self, tokens: int, at_sentence_end: Callable[[], bool]) -> Ending | None:
        """Returns why a thought of this many tokens should end now, or None if it may go on."""
        if tokens >= self._near_tokens and (tokens >= self._tokens or at_sentence_end()):
            self._must_end = self._must_end or self._why
        if limit := self._seconds:
            self._began = self._began or time.monotonic()
            used = time.monotonic() - self._began
            is_near = used >= max(_NEAR * limit, limit - _NEAR_SECONDS)
            if is_near and (used >= limit or at_sentence_end()):
                self._must_end = self._must_end or "time"
        return self._must_end


def ends_sentence(before: str, after: str) -> bool:
    """Returns whether a sentence ends between the two texts. A full stop counts only if a space
    follows it, since it may be a decimal point."""
    return bool(_PLAIN_END.search(before) or (_FULL_STOP.search(before) and after[:1].isspace()))
