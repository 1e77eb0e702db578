"""What an answer comes down to."""

import re
from decimal import Decimal

AFTER_HASHES = re.compile(r"#### (-?[0-9.,]+)")  # as GSM8K marks it, and lm_eval finds it

_BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
# LaTeX's spaces, separators of thousands, dollar signs, and the power of a unit.
_DECORATION = re.compile(r"\\[,!;: ]|\{,\}|,(?=(\\!)?\d{3})|\\?\$|(?<=[a-z}])\^\{?[23]")
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)")
_UNIT = re.compile(r"\\text\w*\{[^{}]*\}|\\?%|[A-Za-z]{2,}\.?\s*$")
_YES_OR_NO = re.compile(r"\W*(yes|no|true|false)[,.!:*]", re.IGNORECASE)
_STATED = re.compile(
    r"answer(?: is|:|\*\*:)\W*([^\W\d].{0,60}?)(?:[.!]\s|\W*$)", re.IGNORECASE | re.MULTILINE
)


def marked(answer: str) -> str | None:
    """What is in the last box, or else after ####."""
    found = _BOX.findall(answer)[-1:] or AFTER_HASHES.findall(answer)[:1]
    return found[0].rpartition("=")[2] if found else None


def numbers(text: str) -> list[Decimal]:
    plain = _DECORATION.sub("", text.replace("\N{MINUS SIGN}", "-"))
    return [Decimal(number) for number in _NUMBER.findall(plain)]


def final_answer(answer: str) -> str:
    """In a form in which two that agree are equal: what is marked, an opening yes or no, what is
    said to be the answer, the last number, or else the whole text."""
    if (final := marked(answer)) is not None:
        bare = _UNIT.sub("", _DECORATION.sub("", final)).strip().removesuffix(".")
        if _NUMBER.fullmatch(bare):
            return _plain(Decimal(bare))
        return re.sub(r"\s|\\text\w*\{([^{}]*)\}", r"\1", final.replace(r"\dfrac", r"\frac"))
    if opening := _YES_OR_NO.match(answer):
        return opening[1].lower()
    if (stated := _STATED.findall(answer)) and not numbers(stated[-1]):
        return str(stated[-1]).lower()
    if found := numbers(answer):
        return _plain(found[-1])
    return " ".join(answer.lower().split()).strip(" .!*")


def _plain(number: Decimal) -> str:
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
