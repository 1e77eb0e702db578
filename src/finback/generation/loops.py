"""Noticing text that goes round in circles, in constant time for each token."""

import re
from collections.abc import Callable, Sequence

import numpy as np

_LONGEST = 512  # tokens in one turn of a loop
_TURNS = 5
# Digits, rules, rows of zeros and items of a list repeat honestly, but not for this many tokens.
_PATIENCE = 400
_SHORT = 8  # tokens, below which a turn with a number or a comma may be such an item
# An answer may have been asked to repeat, so it is ended only after pages of whole sentences.
_ANSWER_PATIENCE, _SENTENCE = 2048, 16

_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2}|[\u3040-\u9fff]")
_ITEM = re.compile(r"[\d,;|&*+=\\]")


class LoopDetector:
    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._recent = np.full(_LONGEST, -1, np.int32)  # newest first
        # For each period, how many tokens in a row have equalled the one a period before.
        self._runs = np.zeros(_LONGEST, np.int32)
        self._enough = (_TURNS - 1) * np.arange(1, _LONGEST + 1, dtype=np.int32)

    def feed(self, token: int) -> bool:
        """Whether the text is in a loop, with this token."""
        if not (period := self._period(token)):
            return False
        turn = self._decode(self._recent[period - 1 :: -1].tolist())
        before, slash, after = turn.partition("\\")  # a turn may begin inside a LaTeX command
        is_item = period < _SHORT and _ITEM.search(turn)
        is_prose = _WORD.search(slash + after + before) and not is_item
        return bool(is_prose or self._runs[period - 1] >= _PATIENCE)

    def _period(self, token: int) -> int:
        """The shortest that has had enough turns, or 0."""
        self._runs += 1
        self._runs *= self._recent == token
        self._recent[1:], self._recent[0] = self._recent[:-1], token
        looping = self._runs >= self._enough
        shortest = int(looping.argmax())
        return shortest + 1 if looping[shortest] else 0


class AnswerLoopDetector(LoopDetector):
    def feed(self, token: int) -> bool:
        period = self._period(token)
        return period >= _SENTENCE and self._runs[period - 1] >= _ANSWER_PATIENCE
