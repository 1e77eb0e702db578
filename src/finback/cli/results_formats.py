"""Reads and writes results, as JSON Lines or as a table for a spreadsheet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from finback.errors import InputError
from finback.files import storage, table
from finback.files.text import read_lines

FORMAT = "finback-results-1"
ADVICE = "give --results another file"

Result = dict[str, Any]

_SHOWN = ["row", "id", "prompt", "text", "reasoning", "finish_reason", "tool_calls", "error"]
_SHOWN += ["thinking_ended"]
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_BOOKKEEPING = ["max_tokens", "settings", "key", "format"]  # last, to reveal a half-written row


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Iterator[Result]:
        for number, line in enumerate(_lines(self._path), 1):
            if result := _parsed(line):
                yield result
            elif line.strip() and not _is_torn(line):
                raise _foreign(self._path, number)

    def whole(self, results: Iterable[Result]) -> Iterator[bytes]:
        return map(self.line, results)

    def line(self, result: Result) -> bytes:
        return storage.json_line(result)


class Table:
    """A results file in CSV or TSV. Columns that a user has added are kept."""

    def __init__(self, path: Path) -> None:
        self._path, self._columns = path, _SHOWN + _BOOKKEEPING
        self._separator = "," if path.suffix.lower() == ".csv" else "\t"

    def read(self) -> Iterator[Result]:
        if not any(map(str.strip, lines := _lines(self._path))):
            return
        header = table.find_header(lines, ["settings"])
        if not header or header.line or not {*_BOOKKEEPING, "text"} <= {*header.names}:
            raise _foreign(self._path, 1)
        names = [name or f"column {index}" for index, name in enumerate(header.names, 1)]
        self._separator, self._columns = (
            header.separator,
            list(dict.fromkeys(names + self._columns)),
        )
        if "".join(lines).count('"') % 2:  # the run was killed inside a quoted cell
            lines[-1] += '"'
        rows = list(table.read_rows(self._path, lines, header))
        for number, cells in rows:
            row = dict(zip(names, map(table.as_written, cells), strict=False))
            if row.get("format") == FORMAT and len(cells) <= len(names):
                yield row | {"max_tokens": int(n) if (n := row["max_tokens"]).isdecimal() else None}
            elif number != rows[-1][0] or not cells[0].isdecimal() or len(cells) > len(names):
                raise _foreign(self._path, number)

    def whole(self, results: Iterable[Result]) -> Iterator[bytes]:
        # The byte-order mark tells Excel that this is UTF-8.
        yield f"\ufeff{table.write_row(self._columns, self._separator)}".encode()
        yield from map(self.line, results)

    def line(self, result: Result) -> bytes:
        cells = (_cell(result.get(name)) for name in self._columns)
        return table.write_row(cells, self._separator).encode(errors="backslashreplace")


def format_of(path: Path) -> JsonLines | Table:
    """Picks a results file's format. A file that holds JSON Lines keeps that format, whatever its
    name."""
    first = next((line.strip() for line in _lines(path) if line.strip()), "")
    if path.suffix.lower() in _WORKBOOKS and not first.startswith("{"):
        raise InputError(f"Finback writes no {path.suffix} files. Name it .csv, which opens alike.")
    is_table = path.suffix.lower() in table.SUFFIXES and not first.startswith("{")
    return Table(path) if is_table else JsonLines(path)


def _lines(path: Path) -> list[str]:
    return list(read_lines(path, lenient=True)) if path.exists() else []


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _foreign(path: Path, number: int) -> InputError:
    return InputError(
        f"{path}, line {number} is not a result that this Finback wrote. Delete that line, or "
        f"{ADVICE}."
    )


def _parsed(line: str) -> Result | None:
    try:
        result: Result = json.loads(line)
        return result if result["format"] == FORMAT and isinstance(result["key"], str) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _is_torn(line: str) -> bool:
    """Returns whether a line is an unfinished result, as a killed run leaves."""
    opening = json.dumps({"format": FORMAT}).removesuffix("}")
    return not line.endswith("\n") and opening.startswith(line[: len(opening)])
