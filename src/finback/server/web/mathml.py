"""LaTeX to MathML Core, the part of MathML that every browser draws."""

import html
import re
import unicodedata
from xml.etree.ElementTree import Element, tostring

from latex2mathml.converter import convert_to_element
from latex2mathml.symbols_parser import convert_symbol

TAGS = {"math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom"}
TAGS |= {"mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"}
TAGS |= {"mtable", "mtr", "mtd"}
# No link, style, class or colour: a formula can neither load anything nor hide or pose as the page.
ATTRIBUTES = {"display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "accent"}
ATTRIBUTES |= {"stretchy", "fence", "form", "largeop", "movablelimits", "minsize", "maxsize"}
ATTRIBUTES |= {"width", "lspace", "rspace", "columnalign", "columnspacing", "notation"}

# A few macros that call one another expand without bound.
_MACRO = re.compile(r"\\(?:def|newcommand|newenvironment|DeclareMathOperator)(?![a-zA-Z])")
_ENVIRONMENT = re.compile(r"\\(begin|end)\{(aligned|align|eqnarray|gathered|gather)\*?\}")
_BRACKETED = re.compile(r"\\begin\{([pbBvV]matrix)\}(?:(?!\\begin).)*?\\end\{\1\}", re.DOTALL)
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")
_ALPHABETS = {"double-struck": r"\mathbb", "script": r"\mathcal", "fraktur": r"\mathfrak"}
_LIMITS = {"lim", "max", "min", "sup", "inf"}


def convert(latex: str, display: bool) -> str | None:
    """None where the LaTeX is broken or defines macros."""
    if _MACRO.search(latex):
        return None
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a model means per cent, never a comment
    latex = _ENVIRONMENT.sub(_known_environment, latex)
    latex = _BRACKETED.sub(r"{\g<0>}", latex)  # or its brackets grow to fit its neighbours
    if r"\\" in latex and r"\begin" not in latex and display:
        latex = rf"\begin{{matrix}}{latex}\end{{matrix}}"  # browsers break no line in a formula
    try:
        root = convert_to_element(latex, display="block" if display else "inline")
        for element in root.iter():
            _adapt(element)
        # The converter's own serialiser would let the content of \text{} through as markup.
        return tostring(root, encoding="unicode", short_empty_elements=False)
    except Exception:  # its errors share no base class, and include IndexError and the like
        return None


def _known_environment(match: re.Match[str]) -> str:
    return rf"\{match[1]}{{{'matrix' if match[2].startswith('gather') else 'align*'}}}"


def _adapt(element: Element) -> None:
    element.attrib = {name: value for name, value in element.items() if name in ATTRIBUTES}
    if element.tag not in TAGS:
        element.tag = "mrow"  # the style sheet draws <menclose> from its notation
    elif element.tag == "msub" and len(element) and element[0].text in _LIMITS:
        element.tag = "munder"
        element[0].set("movablelimits", "true")
    if text := _REFERENCE.sub(lambda match: html.unescape(match[0]), element.text or ""):
        _adapt_symbol(element, text)


def _adapt_symbol(element: Element, text: str) -> None:
    alphabet = _ALPHABETS.get(element.get("mathvariant", ""))
    if alphabet and (code := convert_symbol(f"{alphabet}{{{text}}}")):
        text = chr(int(code, 16))
    if element.tag == "mtext":
        text = re.sub(r"\\([%$&#_])", r"\1", text)
    elif "\N{PRIME}" <= text[0] <= "\N{TRIPLE PRIME}":
        element.set("class", "prime")
    elif element.tag == "mi" and len(text) > 1 and text.isalpha():
        element.set("class", "function")
    elif element.tag == "mi" and len(text) == 1 and _is_operator(text):
        element.tag = "mo"  # which gives it its spacing
        element.set("stretchy", "false")
    element.text = text


def _is_operator(symbol: str) -> bool:
    return symbol in ":;" or unicodedata.category(symbol) in ("Sm", "Ps", "Pe")
