"""A Markdown parser for what models write, which leaves doubtful markup as plain text."""

import re
from itertools import pairwise
from textwrap import indent

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, table
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_UNSPACED = "\u2e80-\uffff"  # scripts that put no space between words, and their punctuation
_QUOTES = "\"'\u2018\u2019\u201c\u201d\u2013\u2014"
_OPENS = re.compile(
    rf"(?<![^\s(\[{_QUOTES}{_UNSPACED}])(?:\*\*\*?(?=[^\s*/])|\*(?=[\w(\[`$\\{_QUOTES}]))"
)
_CLOSES = re.compile(
    rf"(?<=[^\s(\[{{/])(?:\*{{1,3}}(?![^\s.,;:!?)\]{_QUOTES}{_UNSPACED}])|\*\*(?=[-/(]))"
)
_RUN = re.compile(r"\*+|_+")
_ESCAPE = re.compile(r"\\(?:([*`$|])|\\)")

# Ways to split a table row: at every bar, at bars outside code, maths and brackets, or at bars with
# spaces around them.
_SPANS = r"\\\(.*?\\\)|`[^`]*`|\$[^$]*\$(?!\d)|\([^()]*\)|\{[^{}]*\}"
_BARS = [
    re.compile(pattern)
    for pattern in (r"\\.|(\|)", rf"{_SPANS}|\\.|(\|)", rf"{_SPANS}|\\.|(?<!\S)(\|)(?!\S)")
]


def plugin(parser: MarkdownIt) -> None:
    # A reference could change a link in a block that is already shown. A line under some text is as
    # often part of a written sum as a heading.
    parser.disable(["entity", "reference", "lheading"])
    blocks = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.at("blockquote", _quote, {"alt": blocks})
    parser.block.ruler.at("table", _table, {"alt": blocks[:2]})
    parser.inline.ruler.at("newline", _indented)
    parser.inline.ruler.before("backticks", "literal", _literal)
    parser.inline.ruler.at("escape", _escape)
    parser.core.ruler.after("inline", "as_written", _as_written)


def as_source(text: str, like: Token) -> list[Token]:
    """Returns tokens for a plain paragraph of `text`, to replace the block that `like` opens."""
    return [
        Token("paragraph_open", "p", 1, map=like.map, level=like.level, block=True),
        Token("inline", "", 0, level=like.level + 1, children=[Token("text", "", 0, content=text)]),
        Token("paragraph_close", "p", -1, level=like.level, block=True),
    ]


def _quote(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Parses a block quote, except in lines such as ">= 5" or Python's ">>> "."""
    return _line(state, first)[:2] in (">", "> ") and blockquote(state, first, end, silent)


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Parses a table. One with more cells than its header has columns stays as source text."""
    begun = len(state.tokens)
    if not table(state, first, end, silent):
        return False
    tokens = state.tokens[begun:]
    cells = [token for token in tokens if token.type == "inline"]
    rows = [token.map[0] for token in tokens if token.type == "tr_open" and token.map]
    for number, line in enumerate(rows):
        columns = len(cells) // len(rows)
        if (texts := _cells(_line(state, line), columns)) is None:
            source = "\n".join(_line(state, each) for each in range(first, state.line))
            state.tokens[begun:] = as_source(source, tokens[0])
            break
        for index, cell in enumerate(cells[number * columns : (number + 1) * columns]):
            cell.content = texts[index].strip() if index < len(texts) else ""
    return True


def _cells(row: str, columns: int) -> list[str] | None:
    ways = [_split(row, bars) for bars in _BARS]
    exact = (cells for cells in ways if len(cells) == columns)
    return next(exact, ways[1] if len(ways[1]) < columns else None)


def _split(row: str, pattern: re.Pattern[str]) -> list[str]:
    bars = [-1, *(match.start() for match in pattern.finditer(row) if match[1]), len(row)]
    cells = [row[start + 1 : stop] for start, stop in pairwise(bars)]
    return cells[not cells[0] : len(cells) - (not cells[-1])]


def _line(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip()


def _indented(state: StateInline, silent: bool) -> bool:
    """Keeps the indentation of code that has no fence."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.pending = state.pending.rstrip(" ")
        state.push("hardbreak", "br", 0)
    state.pos += 1
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """Parses a backslash escape, but keeps the backslashes of paths, regexes and LaTeX."""
    if not (match := _ESCAPE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[1] or match[0]
    state.pos = match.end()
    return True


def _literal(state: StateInline, silent: bool) -> bool:
    """Keeps * and _ as text where they are not emphasis, as in 2*r*h or __init__."""
    text, start, end = state.src, state.pos, state.posMax
    if not (run := _RUN.match(text, start, end)):
        return False
    if _OPENS.match(text, start, end) or _CLOSES.match(text, start, end):
        return False
    if not silent:
        state.pending += run[0]
    state.pos = run.end()
    return True


def _as_written(state: StateCore) -> None:
    """Restores the indentation that block parsing removed, and the | in code inside tables."""
    lines = state.src.split("\n")
    for index, token in enumerate(state.tokens):
        before = state.tokens[index - 1]
        if token.type == "code_block":
            token.content = indent(token.content, "    ")
        elif token.children is None:
            continue
        elif before.type in ("td_open", "th_open"):
            for child in token.children:
                if child.type == "code_inline":
                    child.content = child.content.replace("\\|", "|")
        elif before.type == "paragraph_open" and before.level == 0 and token.map:
            line = lines[token.map[0]]
            if spaces := line[: len(line) - len(line.lstrip(" "))]:
                token.children.insert(0, Token("text", "", 0, content=spaces))
