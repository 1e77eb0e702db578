r"""Finds maths in Markdown, as models write it: \( \), \[ \], $, $$, environments and \boxed{}.

As in TeX, no formula holds a blank line. So one that is never closed swallows nothing.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_LENGTH = 4000

_OPENER = re.compile(r"\\\(|\\\[|\$\$|\\begin\{[a-zA-Z]+\*?\}")
_CLOSERS = {r"\(": r"\)", r"\[": r"\]", "$$": "$$"}
_BLANK_LINE = re.compile(r"\n[ \t>]*\n")
_BRACE = re.compile(r"\\.|[{}]")
_DOLLARS = re.compile(r"\$((?:\\.|[^\\$`\n])+)\$(?![0-9A-Za-z]{3}|\d)")
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2}")

_Found = tuple[str, int]  # the LaTeX, and the index at which the text continues


def plugin(parser: MarkdownIt) -> None:
    interrupts = ["paragraph", "blockquote", "list"]
    parser.block.ruler.before("table", "formula", _block, {"alt": interrupts})
    parser.inline.ruler.before("escape", "formula", _inline)


def _block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Parses a display formula on lines of its own, which might look like a list or a heading."""
    start = state.bMarks[first] + state.tShift[first]
    if state.is_code_block(first) or state.src.startswith(r"\(", start):
        return False
    if not (found := _delimited(state.src, start, state.eMarks[end - 1])):
        return False
    stop = found[1]
    last = first + state.src.count("\n", start, stop)
    if state.src[stop : state.eMarks[last]].strip() or _BLANK_LINE.search(state.src, start, stop):
        return False
    if not silent:
        # Read the lines again, without the markers of an enclosing quote or list.
        source = state.getLines(first, last + 1, state.blkIndent, False).strip()
        token = state.push("formula", "math", 0)
        token.content = (_delimited(source, 0, len(source)) or found)[0]
        token.meta, token.map = {"display": True}, [first, last + 1]
        state.line = last + 1
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    text, start, end = state.src, state.pos, state.posMax
    found = _delimited(text, start, end) or _dollars(text, start, end) or _boxed(text, start, end)
    if not found:
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.content = found[0]
        token.meta = {"display": text.startswith((r"\[", "$$", r"\begin"), start)}
    state.pos = found[1]
    return True


def _delimited(text: str, start: int, end: int) -> _Found | None:
    if not (match := _OPENER.match(text, start, end)):
        return None
    opener = match[0]
    closer = _CLOSERS.get(opener) or opener.replace("begin", "end", 1)
    close = text.find(closer, match.end(), min(end, start + MAX_LENGTH))
    if close <= match.end():
        return None
    stop = close + len(closer)
    return text[match.end() : close] if opener in _CLOSERS else text[start:stop], stop


def _dollars(text: str, start: int, end: int) -> _Found | None:
    """Parses $x$ or $ x + 1 $, but not "$5 and $10", "$5-$10", "5$ or 6$" or "$HOME/$USER"."""
    match = _DOLLARS.match(text, start, min(end, start + MAX_LENGTH))
    if not match or text[start - 1 : start].isdigit():
        return None
    latex = match[1]
    if latex[0].isspace() != latex[-1].isspace() or latex.isspace():
        return None
    if latex[0].isspace() and _WORD.search(latex) and not set(latex) & set("\\=^_"):
        return None
    return latex, match.end()


def _boxed(text: str, start: int, end: int) -> _Found | None:
    if text.startswith(r"\boxed{", start):
        depth = 0
        for match in _BRACE.finditer(text, start, min(end, start + MAX_LENGTH)):
            depth += (match[0] == "{") - (match[0] == "}")
            if depth == 0 and match[0] == "}":
                return text[start : match.end()], match.end()
    return None
