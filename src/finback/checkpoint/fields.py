"""Typed access to a model's JSON files, with errors that name the file and the field."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from finback.checkpoint.text_file import read_json
from finback.errors import InputError

T = TypeVar("T")
D = TypeVar("D")

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
}
# Far beyond any model, and within what the arithmetic on them can take.
_MOST_COUNTED = 1 << 40
_LEAST_NUMBER, _MOST_NUMBER = 1e-20, 1e20
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Fields:
    """A JSON object. A field that is null counts as absent."""

    data: Mapping[str, Any]
    file: str
    prefix: str = ""

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """The object in a file, or an empty one where there is no file."""
        if path is None:
            return cls({}, "")
        data = read_json(path)
        if not isinstance(data, dict):
            raise InputError(f"{path} must hold a JSON object. Mend or replace it.")
        return cls(data, str(path))

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.file}: {self.prefix}{key} {problem}.")

    def get(self, key: str, kind: type[T], default: D) -> T | D:
        return default if self.data.get(key) is None else self.need(key, kind)

    def need(self, key: str, kind: type[T]) -> T:
        value = self.data.get(key)
        if value is None:
            raise self.error(key, "is missing")
        if kind is float and type(value) is int and abs(value) < 2**1023:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(key, f"must be {_KINDS[kind]}, not {json.dumps(value)[:60]}")
        if isinstance(value, str) and _SURROGATE.search(value):
            raise self.error(key, "holds half of a Unicode character")
        return value

    def count(self, key: str, default: int | None = None, *, most: int = _MOST_COUNTED) -> int:
        value = self.need(key, int) if default is None else self.get(key, int, default)
        return int(self._between(key, value, 1, most))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.need(key, float) if default is None else self.get(key, float, default)
        return self._between(key, value, _LEAST_NUMBER, _MOST_NUMBER)

    def token_ids(self, key: str) -> list[int]:
        """A field that holds one token id or a list of them."""
        value = self.data.get(key)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            shown = json.dumps(value)[:60]
            raise self.error(key, f"must be a token id or a list of them, not {shown}")
        return ids

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.file, f"{self.prefix}{key}.")

    def _between(self, key: str, value: float, least: float, most: float) -> float:
        if value <= 0:
            raise self.error(key, f"must be above zero, not {value!s:.30}")
        if not least <= value <= most:
            raise self.error(key, f"must be from {least} to {most}, not {value!s:.30}")
        return value
