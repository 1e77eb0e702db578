"""Decides whether a reply to a GSM8K problem is right."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from finback.generation import answers

_AFTER_HASHES = re.compile(r"#### (-?[0-9.,]+)")  # lm_eval's
_ANY_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")  # lm_eval's, from version 3 of its task


class Marks(NamedTuple):
    strict: bool
    flexible: bool


@dataclass(frozen=True)
class Score:
    correct: int
    accuracy: float
    stderr: float | None  # None for a single question

    @classmethod
    def of(cls, marks: Sequence[bool]) -> Self:
        count = len(marks)
        stderr = statistics.stdev(map(float, marks)) / math.sqrt(count) if count > 1 else None
        return cls(sum(marks), sum(marks) / count, stderr)


def mark_completion(reply: str, solution: str) -> Marks:
    """Scores a completion as lm_eval does, by comparing strings: 18.00 is not 18."""
    marked, numbers = _AFTER_HASHES.search(reply), _ANY_NUMBER.findall(reply)
    wanted = _bare(solution)
    return Marks(
        strict=marked is not None and _bare(marked[1]) == wanted,
        flexible=bool(numbers) and _bare(numbers[-1]) == wanted,
    )


def mark_chat(answer: str, solution: str) -> Marks:
    """Scores a chat's answer, comparing numbers by value.

    The strict score takes the number in the last box or after ####. The flexible score falls back
    on the last number.
    """
    wanted, final = answers.quantity(_bare(solution)), answers.marked(answer)
    given = answers.last_number(answer) if final is None else answers.quantity(final)
    right = given is not None and wanted is not None and given.value == wanted.value
    return Marks(right and final is not None, right)


def _bare(text: str) -> str:
    return re.sub(r"[,$]", "", text).rpartition("#### ")[2].removesuffix(".")
