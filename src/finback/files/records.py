"""Reads a file as a sequence of records: a JSON list, JSON Lines, a table or plain lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, Literal

from finback.errors import InputError
from finback.files import table
from finback.files.text import not_json, read_lines

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")

_Line = tuple[int, str]


@dataclass(frozen=True)
class Record:
    kind: Literal["entry", "line", "row", "text"]  # of a list, JSON Lines, a table, or plain lines
    number: int
    value: Any
    fault: str | None = None  # why the line cannot be parsed; `value` is then its text

    @property
    def place(self) -> str:
        return f"{'entry' if self.kind == 'entry' else 'line'} {self.number}"


def read_records(path: Path, *, plain: bool = True, lenient: bool = False) -> Iterator[Record]:
    """Yields a file's records lazily. Plain lines of text are accepted only if `plain` is set."""
    return _records(path, _lines(path, lenient), plain=plain)


def _lines(path: Path, lenient: bool) -> Iterator[str]:
    # Concatenated files have a byte-order mark at the start of each part.
    return (line.lstrip("\ufeff") for line in read_lines(path, lenient=lenient))


def _records(path: Path, text: Iterable[str], *, plain: bool) -> Iterator[Record]:
    lines: Iterator[_Line] = dropwhile(lambda line: not line[1].strip(), enumerate(text, 1))
    head = _first_two(lines)
    filled = [line.strip() for _, line in head if line.strip()]
    if not filled:
        return
    lines = chain(head, lines)
    is_json = not plain or path.suffix.lower() in _JSON_SUFFIXES

    goes_on = filled[0][0] in "[{" and _line(0, filled[0]).fault
    if goes_on or (
        filled[0][0] == "[" and len(filled) == 1
    ):  # the whole file may be one JSON value
        lines = iter(everything := list(lines))
        try:
            yield from _entries(json.loads("\n" * (head[0][0] - 1) + _joined(everything)))
            return
        except (ValueError, RecursionError) as error:
            if filled[0] == "[" or (filled[0] == "{" and is_json):
                raise not_json(path, error) from None

    if is_json or any(isinstance(_line(0, line).value, dict) for line in filled):
        yield from (_line(number, line.strip()) for number, line in lines if line.strip())
    else:
        yield from (Record("text", number, line) for number, line in lines)


def read_rows(
    path: Path, columns: Sequence[str], *, plain: bool = True, lenient: bool = False
) -> Iterator[Record]:
    """Yields the rows of a CSV or TSV table, or the records of any other text file.

    A table's header must include a name from `columns`. Other files are read as by `read_records`.
    """
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path} is not text. Save it as CSV in UTF-8.")
    lines = list(_lines(path, lenient))
    first = next((line.strip() for line in lines if line.strip()), "")
    is_json = suffix in _JSON_SUFFIXES or first.startswith(("{", "["))
    header = None if is_json else table.find_header(lines, columns)
    if header and (suffix in table.SUFFIXES or _is_table(lines, header)):
        return _table_rows(path, lines, header)
    if suffix in table.SUFFIXES and first and not is_json:
        raise InputError(
            f"{path} has no column named {' or '.join(columns)}. It begins {first[:80]!r}.",
            "column",
        )
    return _records(path, lines, plain=plain)


def _is_table(lines: Sequence[str], header: table.Header) -> bool:
    """Guesses whether a file is a table, when its suffix does not say so.

    The line that was taken for the header may only be a prompt that resembles one.
    """
    is_first = not any(line.strip() for line in lines[: header.line])
    are_names = all(len(name.split()) <= 2 for name in header.names)
    return len(header.names) > 1 and (header.separator == "\t" or (is_first and are_names))


def _table_rows(path: Path, lines: Sequence[str], header: table.Header) -> Iterator[Record]:
    names = [table.plain_name(name) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice}. Rename one.")
    named = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in table.read_rows(path, lines, header):
        if any(map(str.strip, cells[len(names) :])):
            fault = f"has {len(cells)} cells for {named} columns; quote text with a separator in it"
            yield Record("row", number, header.separator.join(cells), fault)
        else:
            row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
            yield Record("row", number, row)


def _first_two(lines: Iterable[_Line]) -> list[_Line]:
    """Consumes and returns the first two non-blank lines, with any blank lines between them."""
    head: list[_Line] = []
    for line in lines:
        head.append(line)
        if len(head) > 1 and line[1].strip():
            break
    return head


def _joined(lines: Iterable[_Line]) -> str:
    return "".join(line for _, line in lines)


def _entries(document: Any) -> list[Record]:
    """Splits a JSON list into records. Any other value, or a list of messages, is one record."""
    is_list = isinstance(document, list)
    is_chat = is_list and document and isinstance(document[0], dict) and "role" in document[0]
    values = document if is_list and not is_chat else [document]
    return [Record("entry", number, value) for number, value in enumerate(values, 1)]


def _line(number: int, line: str) -> Record:
    try:
        return Record("line", number, json.loads(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Record("line", number, line, f"is not valid JSON ({getattr(error, 'msg', error)})")
