"""The file that a run resumes from: JSON Lines, with the settings first and then each reply."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from finback.errors import InputError
from finback.evals.gsm8k.solvers import Answer
from finback.files import storage

FORMAT, VERSION = "finback-gsm8k", 1

_ADVICE = "Give --resume another file."


class Journal:
    def __init__(self, file: BinaryIO, answers: dict[int, Answer]) -> None:
        self._file, self.answers = file, answers

    def add(self, index: int, answer: Answer) -> None:
        self._file.write(_line({"index": index, **asdict(answer)}))
        self._file.flush()
        os.fsync(self._file.fileno())
        self.answers[index] = answer


@contextmanager
def open_journal(path: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Opens a run's journal, new or existing. A file that is refused is left unchanged."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            busy = InputError(f"Another run is writing to {path}. {_ADVICE}")
            stack.enter_context(storage.sole_writer(path, busy))
            if not path.exists() or (path.is_file() and not path.stat().st_size):
                with storage.write_whole(path) as new:
                    new.write(_line({"format": FORMAT, "version": VERSION, "settings": settings}))
            file = stack.enter_context(path.open("r+b"))
        except OSError as error:
            raise InputError(f"{path} cannot be used: {error.strerror}. {_ADVICE}") from None

        *lines, torn = file.read().split(b"\n")  # a kill may have left part of a line
        _check_header(path, lines[0] if lines else b"", settings)
        answers = dict(_entry(path, n, line) for n, line in enumerate(lines[1:], 2) if line.strip())
        file.truncate(file.seek(-len(torn), os.SEEK_END))
        yield Journal(file, answers)


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _check_header(path: Path, line: bytes, settings: dict[str, Any]) -> None:
    try:
        header = json.loads(line)
        version = {FORMAT: header["version"]}[header["format"]]
        stored = dict(header["settings"]) if version == VERSION else {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} was not written by `finback eval gsm8k`. {_ADVICE}") from None
    if version != VERSION:
        raise InputError(
            f"{path} has format {version}, and this Finback reads {VERSION}. {_ADVICE}"
        )
    stored.setdefault("identity", settings.get("identity"))  # the file may lack this key
    changes = [
        f"{key} was {json.dumps(stored.get(key))}, now {json.dumps(settings.get(key))}"
        for key in stored | settings
        if stored.get(key) != settings.get(key)
    ]
    if (stored.get("precision"), settings.get("precision")) == ("int4", "int4-imatrix"):
        changes.append("--quantizer search gives that int4")
    if changes:
        raise InputError(
            f"{path} is from a run with other settings: {'; '.join(changes)}. {_ADVICE}"
        )


def _entry(path: Path, number: int, line: bytes) -> tuple[int, Answer]:
    try:
        record = json.loads(line)
        parts = [record[key] for key in ("text", "reasoning", "finish_reason")]
        if type(record["index"]) is int and all(isinstance(part, str) for part in parts):
            return record["index"], Answer(*parts)
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path}, line {number} is damaged. Delete that line to have it asked again.")
