"""When a thought has to end."""

import math
import re
import time
from typing import Literal

from finback.generation.loops import LoopDetector

Ending = Literal["model", "budget", "time", "user", "loop", "context", "max_tokens"]

_NEAR = 0.8  # of a limit, from which on the end of a sentence is taken
_NEAR_TOKENS, _NEAR_SECONDS = 64, 2.0  # but no earlier than this before it
_FULL_STOP = re.compile(r"[.!?][\"')*$]*\Z")
_PLAIN_END = re.compile(r"[\n。！？]\Z")  # noqa: RUF001


class ThinkingLimits:
    def __init__(
        self, tokens: dict[Ending, int], seconds: float | None, loops: LoopDetector | None
    ) -> None:
        """`tokens` are its limits, by what sets them."""
        self._why: Ending = min(tokens, key=tokens.__getitem__, default="budget")
        self._tokens, self._seconds = tokens.get(self._why, math.inf), seconds or math.inf
        self._loops = loops
        self._began: float | None = None
        self._must_end: Ending | None = None

    def interrupt(self) -> None:
        """From any thread."""
        self._must_end = self._must_end or "user"

    def note(self, token: int) -> None:
        if self._loops and self._loops.feed(token):
            self._must_end = self._must_end or "loop"

    def due(self, tokens: int, before: str, after: str) -> Ending | None:
        """Why it should end after so many tokens, between these two texts, if it should."""
        self._began = self._began or time.monotonic()
        limits: list[tuple[Ending, float, float, float]] = [
            (self._why, tokens, self._tokens, _NEAR_TOKENS),
            ("time", time.monotonic() - self._began, self._seconds, _NEAR_SECONDS),
        ]
        for why, used, limit, margin in limits:
            near = used >= max(_NEAR * limit, limit - margin)
            if used >= limit or (near and ends_sentence(before, after)):
                self._must_end = self._must_end or why
        return self._must_end


def ends_sentence(before: str, after: str) -> bool:
    """A full stop counts only once a space follows it, since it may be a decimal point."""
    return bool(_PLAIN_END.search(before) or (_FULL_STOP.search(before) and after[:1].isspace()))
