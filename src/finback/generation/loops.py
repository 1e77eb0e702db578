"""Detects a reply that repeats itself, in constant time for each token."""

import re
import sys
from array import array
from collections.abc import Callable, Sequence

_LONGEST = 512  # the longest period of a loop, in tokens
_TURNS = 5  # how often a period must occur to be a loop
# Digits, rules, rows of zeros and items of a list may rightly repeat, but not for this many tokens.
_PATIENCE = 400
_SHORT = 8  # tokens, below which a period with a number or a comma may be such an item
# An answer may have been asked to repeat, so it is ended only after pages of whole sentences.
_ANSWER_PATIENCE, _SENTENCE = 2048, 16

_WIDTH = 4  # bytes of a token
_KEPT = _WIDTH * max(_TURNS * _LONGEST, _ANSWER_PATIENCE + _LONGEST)

_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2}|[\u3040-\u9fff]")
_ITEM = re.compile(r"[\d,;|&*+=\\]")


class LoopDetector:
    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._recent = bytearray()  # the last tokens, as bytes so that rfind can search them

    def feed(self, token: int) -> bool:
        """Takes the next token, and returns whether the text is now in a loop."""
        if not (period := self._period(token)):
            return False
        turn = self._decode(array("i", self._recent[-_WIDTH * period :]).tolist())
        before, slash, after = turn.partition("\\")  # a turn may begin inside a LaTeX command
        is_item = period < _SHORT and _ITEM.search(turn)
        is_prose = _WORD.search(slash + after + before) and not is_item
        return bool(is_prose) or self._repeats(period, _PATIENCE)

    def _period(self, token: int) -> int:
        """Adds a token. Returns the shortest period that has just occurred _TURNS times, or 0."""
        recent, period = self._recent, 1
        recent += token.to_bytes(_WIDTH, sys.byteorder)
        if (end := len(recent)) > 2 * _KEPT:
            del recent[:-_KEPT]
            end = _KEPT
        # Any period from `period` up repeats at least the last `size` bytes. So their nearest
        # earlier occurrence is the next period to try. Most often there is none.
        while True:
            size = _WIDTH * period * (_TURNS - 1)
            first = -size - _WIDTH * _LONGEST
            if (found := recent.rfind(recent[-size:], first, end - _WIDTH * period)) < 0:
                return 0
            if (distance := end - size - found) == _WIDTH * period:
                return period
            period = -(-distance // _WIDTH)

    def _repeats(self, period: int, count: int) -> bool:
        """Returns whether each of the last `count` tokens equals the one a period before it."""
        return self._recent[: -_WIDTH * period].endswith(self._recent[-_WIDTH * count :])


class AnswerLoopDetector(LoopDetector):
    def feed(self, token: int) -> bool:
        period = self._period(token)
        return period >= _SENTENCE and self._repeats(period, _ANSWER_PATIENCE)
