"""Extracts and normalises a final answer, for voting and scoring. Different answers must never
normalise to the same string."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_BOX = r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_BOXES = re.compile(rf"{_BOX}(?:(?:[\s,$]|\\[(),;]|\\quad|and|or|\\text\{{[ a-z]*\}})*{_BOX})*")
# GSM8K's marker. The number ends its line, whereas a Markdown heading has words after it.
_AFTER_HASHES = re.compile(r"#### *(-?\$?[\d.,/]*\d)\.? *$", re.MULTILINE)
_STATED = re.compile(
    r"answer(?: is|\**:)[\s:*]*(.+?)(?:[.!]\s|[.!]?$)", re.IGNORECASE | re.MULTILINE
)
_YES_OR_NO = re.compile(r"\W*(yes|no|true|false)\W+(?:since|because)\b", re.IGNORECASE)

# LaTeX's spaces and delimiters, separators of thousands, dollar signs and bold type.
_DECORATION = re.compile(
    r"\\[,!;: ()\[\]]|(?<=\d)(\{,\}|,(\\!)?)(?=\d{3}(?!\d))|\\?\$|\\left|\\right|^\*\*|\*\*$"
)
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf)\{([^{}]*)\}")
_NUMBER = r"(?:[0-9]{1,200}(?:\.[0-9]{1,200})?|\.[0-9]{1,200})"
_FRACTION = re.compile(
    rf"\\[dt]?frac\s*(?:\{{\s*({_NUMBER})\s*\}}|(\d))\s*(?:\{{\s*({_NUMBER})\s*\}}|(\d))"
)
_QUANTITY = re.compile(
    rf"(-?{_NUMBER})(?: */ *({_NUMBER}))?"
    r"( *\\?%| *\^\{?\\circ\}?| +[a-zA-Z]{2,}(?:[ /][a-zA-Z]+)*(?:\^\{?[23]\}?)?)?"
)
_LAST = re.compile(rf"(?:(?<!\w)-)?{_NUMBER}(?:/{_NUMBER})?")
_WORKING = re.compile(r"\A(?:[a-zA-Z]\w* *=)?(?:(?:[-+*/().\d ]|\\cdot|\\times|\\div)+=)*")
# Words after a number that make it another number, or no longer one number.
_NO_UNIT = re.compile(r"\b(hundred|thousand|[mb]illion|trillion|dozen|pi|or|and|not|squared|cubed)")


class Quantity(NamedTuple):
    value: Fraction
    unit: str


def marked(answer: str) -> str | None:
    """Returns the final answer that a reply marks with a LaTeX box or with ####, if any.

    The last box wins. Boxes directly next to it are included, separated by commas.
    """
    if boxes := list(_BOXES.finditer(answer)):
        return ", ".join(dict.fromkeys(re.findall(_BOX, boxes[-1][0])))
    return next(iter(_AFTER_HASHES.findall(answer)[-1:]), None)


def quantity(text: str) -> Quantity | None:
    """Parses a text that is one number with at most a unit. Returns None for any other text."""
    plain = _FRACTION.sub(lambda m: f" {m[1] or m[2]}/{m[3] or m[4]}", _bare(text))
    found = _QUANTITY.fullmatch(re.sub(r"\A(-?) ", r"\1", plain))
    if not found or not Decimal(found[2] or 1) or _NO_UNIT.search((found[3] or "").lower()):
        return None
    unit = (found[3] or "").strip().removeprefix("\\")
    return Quantity(Fraction(found[1]) / Fraction(found[2] or 1), re.sub(r"\Adollars?\Z", "", unit))


def last_number(text: str) -> Quantity | None:
    found = _LAST.findall(_DECORATION.sub("", text.replace("\N{MINUS SIGN}", "-")))
    return quantity(found[-1]) if found else None


def final_answer(answer: str) -> str:
    """Returns the normalised final answer: a boxed one, else a stated one, else a leading yes or
    no, else the whole text.

    A number in a sentence is not enough: "221 is prime" and its opposite have the same number.
    """
    if (final := marked(answer)) is None:
        stated, opening = _STATED.findall(answer), _YES_OR_NO.match(answer)
        final = (stated[-1] if stated else opening[1] if opening else answer).lower().strip(" .\n")
        return _canonical(final) or _bare(final)
    if final_word := re.fullmatch(r"[A-Z][a-z]+(?: [A-Za-z]+)*", _bare(final)):
        return final_word[0].lower()  # a single capital keeps its case, as it may be a variable
    return _canonical(final) or re.sub(r"(?<![\w.]) | (?![\w.])", "", _bare(final))


def _canonical(text: str) -> str | None:
    if (found := quantity(text)) is None:
        return None
    decimal = Decimal(found.value.numerator) / found.value.denominator
    return f"{f'{decimal:f}' if decimal == found.value else found.value} {found.unit}".rstrip()


def _bare(text: str) -> str:
    text = _DECORATION.sub("", text.strip().replace("\N{MINUS SIGN}", "-"))
    text = " ".join(re.sub(r"\\[dt]frac", r"\\frac", _TEXT.sub(r" \1", text)).split())
    result = _WORKING.sub("", text).strip()
    return (text if "=" in result else result).removesuffix(".")
