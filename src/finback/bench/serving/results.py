"""Writes a load test's result files, named as vLLM's benchmark_serving names them."""

import json
import os
import re
from pathlib import Path
from typing import Any

from finback.bench.serving.options import Reporting
from finback.errors import InputError
from finback.files import storage


def prepare_folder(file: Path) -> None:
    """Creates and checks the results folder before the run, so that no result is lost."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{file.parent} cannot be made: {error.strerror}.") from None
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"{file} cannot be written. Choose another place.")


class Results:
    def __init__(self, reporting: Reporting, *, several: bool) -> None:
        self._folder, self._several = Path(reporting.result_dir or "").expanduser(), several
        self._name = reporting.result_filename and Path(reporting.result_filename).expanduser()
        prepare_folder(self._folder / (self._name or "result.json"))

    def save(self, result: dict[str, Any]) -> Path:
        path = self._path(result)
        with storage.write_whole(path) as file:
            file.write(json.dumps(result).encode() + b"\n")
        return path

    def _path(self, result: dict[str, Any]) -> Path:
        limit = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
        if self._name:
            path = self._folder / self._name
            return path.with_stem(path.stem + limit) if self._several else path
        model = re.sub(r"[^\w.-]+", "-", Path(result["model_id"]).name)[:100]
        name = f"{result['backend']}-{result['request_rate']}qps{limit}-{model}-{result['date']}"
        return self._folder / f"{name}.json"
