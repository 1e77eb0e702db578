"""The file that `run --results` writes, and goes on with.

It is JSON Lines. Each result is appended as it comes, so a kill loses none, and at the end they are
put in order. A row is known again by its key: a hash of its prompt and its id.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finback import storage
from finback.checkpoint.text_file import read_lines
from finback.errors import InputError
from finback.text.prompt_file import Row

FORMAT = "finback-results-1"

Result = dict[str, Any]

_ADVICE = "give --results another file"


class ResultsFile:
    """`settings` is whatever, beside the prompts, the answers depend on."""

    def __init__(self, path: Path, rows: Sequence[Row], settings: Any) -> None:
        self._path, self._settings = path.resolve(), _digest(settings)
        self._rows = dict(_keyed(rows))
        self._results: dict[str, Result] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A file that is refused is left as it was."""
        busy = InputError(f"Another run is writing to {self._path}. Wait, or {_ADVICE}.")
        with storage.sole_writer(self._path, busy):
            self._results = {r["key"]: r for r in self._read() if _is_answer(r)}
            self._rewrite()
            try:
                yield
            finally:
                self._rewrite()

    def unanswered(self) -> dict[str, Row]:
        return {key: row for key, row in self._rows.items() if key not in self._results}

    def failures(self) -> list[Result]:
        return [result for result in self._in_order() if "error" in result]

    def add(self, key: str, outcome: Result) -> None:
        identity = {"format": FORMAT, "settings": self._settings, "key": key}
        self._results[key] = result = identity | _about(self._rows[key]) | outcome
        with self._path.open("ab") as file:
            file.write(storage.json_line(result))

    def _in_order(self) -> list[Result]:
        """Answers to prompts that have left their file are kept too, at the end."""
        results, rows = self._results, self._rows
        current = [results[key] | _about(row) for key, row in rows.items() if key in results]
        return current + [result for key, result in results.items() if key not in rows]

    def _rewrite(self) -> None:
        with storage.write_whole(self._path) as file:
            file.writelines(map(storage.json_line, self._in_order()))

    def _read(self) -> Iterator[Result]:
        lines = read_lines(self._path, lenient=True) if self._path.exists() else ()
        for number, line in enumerate(lines, 1):
            if result := _parsed(line):
                if result.get("settings") != self._settings and _is_answer(result):
                    raise InputError(
                        f"{self._path} has answers from another model or other options. Use the "
                        f"same, or {_ADVICE}."
                    )
                yield result
            elif line.strip() and not _is_torn(line):
                raise InputError(
                    f"{self._path}, line {number} is not a result that this Finback wrote. Delete "
                    f"that line, or {_ADVICE}."
                )


def _parsed(line: str) -> Result | None:
    try:
        result: Result = json.loads(line)
        return result if result["format"] == FORMAT and isinstance(result["key"], str) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _is_answer(result: Result) -> bool:
    return isinstance(result.get("text"), str)


def _is_torn(line: str) -> bool:
    """Whether it is the beginning of a result, which is what a kill leaves."""
    opening = json.dumps({"format": FORMAT}).removesuffix("}")
    return not line.endswith("\n") and opening.startswith(line[: len(opening)])


def _keyed(rows: Sequence[Row]) -> Iterator[tuple[str, Row]]:
    seen: Counter[str] = Counter()
    for row in rows:
        seen[digest := _digest([row.prompt, row.id])] += 1
        yield f"{digest}-{seen[digest]}", row


def _about(row: Row) -> Result:
    return {"row": row.number, "prompt": row.prompt} | ({} if row.id is None else {"id": row.id})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
