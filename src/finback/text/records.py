"""Files that hold one thing after another: a JSON list, JSON Lines, or lines of plain text."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, Literal

from finback.checkpoint.text_file import not_json, read_lines

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_Line = tuple[int, str]


@dataclass(frozen=True)
class Record:
    kind: Literal["entry", "line", "text"]  # of a list, of JSON Lines, or a plain line with its end
    number: int
    value: Any
    fault: str | None = None  # why a line, which is then the value, is not JSON

    @property
    def place(self) -> str:
        return f"{'entry' if self.kind == 'entry' else 'line'} {self.number}"


def read_records(path: Path, *, plain: bool = True, lenient: bool = False) -> Iterator[Record]:
    """Lines are read only as far as they are asked for. Without `plain`, all must be JSON."""
    # Files that were joined have a byte-order mark at each seam.
    unmarked = (line.lstrip("\ufeff") for line in read_lines(path, lenient=lenient))
    lines: Iterator[_Line] = dropwhile(lambda line: not line[1].strip(), enumerate(unmarked, 1))
    head = _first_two(lines)
    filled = [line.strip() for _, line in head if line.strip()]
    if not filled:
        return
    lines = chain(head, lines)
    is_json = not plain or path.suffix.lower() in _JSON_SUFFIXES

    goes_on = filled[0][0] in "[{" and _line(0, filled[0]).fault
    if goes_on or (filled[0][0] == "[" and len(filled) == 1):  # it may be one document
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


def _first_two(lines: Iterable[_Line]) -> list[_Line]:
    """With the blank ones between them."""
    head: list[_Line] = []
    for line in lines:
        head.append(line)
        if len(head) > 1 and line[1].strip():
            break
    return head


def _joined(lines: Iterable[_Line]) -> str:
    return "".join(line for _, line in lines)


def _entries(document: Any) -> list[Record]:
    """An object is one entry, and so is a list of messages."""
    is_list = isinstance(document, list)
    is_chat = is_list and document and isinstance(document[0], dict) and "role" in document[0]
    values = document if is_list and not is_chat else [document]
    return [Record("entry", number, value) for number, value in enumerate(values, 1)]


def _line(number: int, line: str) -> Record:
    try:
        return Record("line", number, json.loads(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Record("line", number, line, getattr(error, "msg", str(error)))
