"""The base class of all option groups, whose types and bounds pydantic checks."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache, partial
from numbers import Number
from typing import Any, Self, get_type_hints

from finback.errors import InputError, first_problem


def option(
    help: str, default: Any = None, *, short: str | None = None, size: bool = False, **bounds: Any
) -> Any:
    """Declares an option. A `size` is in bytes, and may also be written as text such as 8GB.
    `bounds` are keywords of pydantic's Field, such as ge and le."""
    metadata = {"help": help, "short": short, "size": size, "bounds": bounds}
    return field(default=default, metadata=metadata)


class _RemembersKeywords:
    """Keeps the names of the keywords that an object was made with, out of sight of `vars`."""

    __slots__ = ("_passed",)
    _passed: tuple[str, ...]

    def __new__(cls, **keywords: Any) -> Self:
        self = super().__new__(cls)
        passed = tuple(name for name, value in keywords.items() if value is not None)
        # dataclasses.replace passes every field, which says nothing about the user's choices.
        is_copy = len(keywords) == len(fields(cls))  # type: ignore[arg-type]
        object.__setattr__(self, "_passed", () if is_copy else passed)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            partial(self.__new__, type(self), **dict.fromkeys(self._passed, True)),
            (),
            vars(self),
        )


@dataclass(frozen=True, kw_only=True)
class Options(_RemembersKeywords):
    """A group of options, checked when it is made. None stands for a field's default."""

    def __post_init__(self) -> None:
        given = {}
        for entry in fields(self):
            if (value := getattr(self, entry.name)) is None:
                object.__setattr__(self, entry.name, entry.default)
            elif isinstance(value, str) and entry.metadata["size"]:
                given[entry.name] = _parse_size(value, entry.name)
                object.__setattr__(self, entry.name, given[entry.name])
            elif value is not entry.default:
                given[entry.name] = _builtin(value)
        if given:
            self._check(given)

    def given(self) -> dict[str, Any]:
        """Returns the fields that differ from their defaults."""
        values = ((entry, getattr(self, entry.name)) for entry in fields(self))
        return {entry.name: value for entry, value in values if value != entry.default}

    def chosen(self) -> dict[str, Any]:
        """Returns the fields that the user set, even to their defaults. These override a preset."""
        return {name: getattr(self, name) for name in self._passed} | self.given()

    def updated(self, **changes: Any) -> Self:
        """Returns a copy with `changes`, which count as chosen. None unsets a field."""
        return type(self)(**self.chosen() | changes)

    def _check(self, given: dict[str, Any]) -> None:
        from pydantic import ValidationError  # imported late, to keep `finback --help` fast

        try:
            _model(self.__class__).model_validate(given)  # type: ignore[arg-type]
        except ValidationError as error:
            (name, *inner), problem = first_problem(error.errors())
            value = f"{getattr(self, str(name))!r:.200}"
            is_part = any(isinstance(step, int) or step == "[key]" for step in inner)
            said = f"is {value}, but each entry {problem}" if is_part else f"{problem}, not {value}"
            raise InputError(f"{name} {said}.", str(name)) from None


def _parse_size(text: str, name: str) -> int:
    match = re.fullmatch(r"(\d{1,20}\.?\d*) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError(f"{name}: {text!r} is not a size. Write 4000000, 500MB or 4GiB.", name)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


@cache
def _model(options: type) -> Any:
    from pydantic import ConfigDict, Field, create_model

    types = get_type_hints(options, include_extras=True)
    declared: dict[str, Any] = {
        entry.name: (types[entry.name], Field(None, **entry.metadata["bounds"]))
        for entry in fields(options)
    }
    config = ConfigDict(strict=True, protected_namespaces=())
    return create_model(options.__name__, __config__=config, **declared)


def _builtin(value: Any, depth: int = 2) -> Any:
    """Converts NumPy numbers, paths and mappings to the built-in types that pydantic expects."""
    if isinstance(value, Number) and hasattr(value, "item"):
        return value.item()
    if isinstance(value, Mapping) and depth:
        return {_builtin(key, 0): _builtin(each, 0) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_builtin(each, depth - 1) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
