"""The file that `run --results` writes, and resumes from.

Each result is appended as it arrives, so a killed run loses none. At the end the results are put in
order. A row is identified by its key, a hash of its prompt and its id.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from finback.cli.prompt_file import Row
from finback.cli.results_formats import ADVICE, FORMAT, Result, format_of
from finback.errors import InputError
from finback.files import storage
from finback.generation.reply import Reply

_OLD_DEFAULT = " The int4 of version 0.1 is now --quantizer search."
_OUTCOME = {"error", *(field.name for field in fields(Reply))}  # the rest may be a user's notes


@dataclass(frozen=True)
class Settings:
    """The model and options that a results file's answers depend on."""

    model: str
    precision: str
    system: str | None
    params: dict[str, Any]  # the options that were given
    identity: str  # a hash of the model's files and load options

    @property
    def digest(self) -> str:
        """A hash of the settings. It omits max_tokens, so a run with a higher limit can redo
        truncated rows."""
        params = {name: value for name, value in self.params.items() if name != "max_tokens"}
        return _digest([self.model, self.precision, self.system, params, self.identity])

    @property
    def max_tokens(self) -> float:
        return float(self.params.get("max_tokens", math.inf))

    def made(self, result: Result) -> bool:
        if "max_tokens" not in result:  # such a result hashes max_tokens, and not the identity
            parts = [self.model, self.precision, self.system, self.params]
            return bool(result.get("settings") == _digest(parts))
        return result.get("settings") == self.digest and _limit(result) <= self.max_tokens


class ResultsFile:
    def __init__(self, path: Path, rows: Sequence[Row], settings: Settings) -> None:
        self._path, self._settings = path.resolve(), settings
        self._layout, self._rows = format_of(self._path), dict(_keyed(rows))
        self._results: dict[str, Result] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Opens the file for appending results. A file that is refused is left unchanged."""
        busy = InputError(f"Another run is writing to {self._path}. Wait, or {ADVICE}.")
        with storage.sole_writer(self._path, busy):
            self._results = {result["key"]: result for result in self._read()}
            self._rewrite()
            try:
                yield
            finally:
                self._rewrite()

    def unanswered(self) -> dict[str, Row]:
        def is_final(result: Result) -> bool:
            has_more_room = "max_tokens" in result and _limit(result) < self._settings.max_tokens
            was_cut = result.get("finish_reason") == "length"
            was_hurried = result.get("thinking_ended") == "max_tokens"
            return _is_answer(result) and not ((was_cut or was_hurried) and has_more_room)

        return {
            key: row for key, row in self._rows.items() if not is_final(self._results.get(key, {}))
        }

    def failures(self) -> list[Result]:
        return [r for r in self._in_order() if r.get("error") and r["key"] in self._rows]

    def add(self, key: str, outcome: Result) -> None:
        identity: Result = {"format": FORMAT, "settings": self._settings.digest, "key": key}
        identity |= {"max_tokens": self._settings.params.get("max_tokens")}
        earlier = {k: v for k, v in self._results.get(key, {}).items() if k not in _OUTCOME}
        self._results[key] = result = earlier | identity | _about(self._rows[key]) | outcome
        with self._path.open("ab") as file:
            file.write(self._layout.line(result))

    def _in_order(self) -> list[Result]:
        """Returns the results in the prompts' order, followed by those whose prompts are gone."""
        results, rows = self._results, self._rows
        current = [results[key] | _about(row) for key, row in rows.items() if key in results]
        return current + [
            result for key, result in results.items() if key not in rows and _is_answer(result)
        ]

    def _rewrite(self) -> None:
        with storage.write_whole(self._path) as file:
            file.writelines(self._layout.whole(self._in_order()))

    def _read(self) -> Iterator[Result]:
        for result in self._layout.read():
            if _is_answer(result) and not self._settings.made(result):
                hint = _OLD_DEFAULT if self._settings.precision.endswith("imatrix") else ""
                raise InputError(
                    f"{self._path} has answers from another model or other options, or the model's "
                    f"files have changed. Use the same, or {ADVICE}.{hint}"
                )
            yield result


def ran_out_thinking(result: Result) -> bool:
    said = result.get("text") or result.get("tool_calls")
    return result.get("finish_reason") == "length" and not said


def _is_answer(result: Result) -> bool:
    is_text = isinstance(result.get("text"), str)
    return is_text and not (result.get("error") or ran_out_thinking(result))


def _limit(result: Result) -> float:
    return result["max_tokens"] if isinstance(result["max_tokens"], int) else math.inf


def _keyed(rows: Sequence[Row]) -> Iterator[tuple[str, Row]]:
    seen: Counter[str] = Counter()
    for row in rows:
        seen[digest := _digest([row.prompt, row.id, *filter(None, [row.request])])] += 1
        yield f"{digest}-{seen[digest]}", row


def _about(row: Row) -> Result:
    return {"row": row.number, "prompt": row.prompt} | ({} if row.id is None else {"id": row.id})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
