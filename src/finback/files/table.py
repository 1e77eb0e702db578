"""Reads and writes CSV and TSV files, with the quirks that spreadsheets give them."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from finback.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab")

_SEPARATORS = ",;\t|"
_TITLE_LINES = 30  # how many lines may precede the header
_FENCE = "```"  # surrounds a table that was copied from a chat
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")

csv.field_size_limit(1 << 30)


@dataclass(frozen=True)
class Header:
    line: int  # counted from 0
    separator: str
    names: list[str]


def plain_name(name: str) -> str:
    return " ".join(name.lower().split())


def find_header(lines: Sequence[str], wanted: Collection[str]) -> Header | None:
    """Finds the header line and the separator of a table that has one of the `wanted` columns.

    A line with several names is preferred, since a title above the header may be one of the names.
    """
    found = []
    for number, line in enumerate(islice(lines, _TITLE_LINES)):
        if line.lower().startswith("sep="):  # Excel's hint
            continue
        for separator in _SEPARATORS:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(plain_name(name) in wanted for name in names):
                found.append(Header(number, separator, [name.strip() for name in names]))
    if not found:
        return None
    wide = (header for header in found if sum(map(bool, header.names)) > 1)
    # If no line has several names, the table has one column, and its first match is the header.
    return next(wide, max(found, key=lambda header: (-header.line, len(header.names))))


def read_rows(path: Path, lines: Sequence[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields each non-empty row's first line number and its cells."""
    start = header.line + 1
    reader = csv.reader(lines[start:], delimiter=header.separator, strict=True)
    number, names = start + 1, list(map(plain_name, header.names))
    try:
        for cells in reader:
            if len(names) == 1:  # a spreadsheet does not quote separators in a single column
                cells = [header.separator.join(cells)]
            if "".join(cells).strip() not in ("", _FENCE) and list(map(plain_name, cells)) != names:
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number} has a quotation mark out of place ({error}). Put the cell in "
            "quotes, and double those inside it."
        ) from None


def write_row(cells: Iterable[str], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerow(map(_as_text, cells))
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would otherwise run as a formula."""
    cell = cell.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return f"'{cell}" if _is_guarded(cell) else cell


def as_written(cell: str) -> str:
    """Removes the protective apostrophe that `write_row` may have added to a cell."""
    return cell[1:] if cell.startswith("'") and _is_guarded(cell[1:]) else cell


def _is_guarded(cell: str) -> bool:
    return cell.lstrip("' ").startswith(_FORMULA)
