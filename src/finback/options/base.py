"""How an option is declared. Pydantic checks its type and its bounds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Number
from typing import Any, get_type_hints

from finback.errors import InputError, first_problem


def option(help: str, default: Any = None, *, short: str | None = None, **bounds: Any) -> Any:
    """`bounds` are keywords of pydantic's Field, such as ge and le."""
    return field(default=default, metadata={"help": help, "short": short, "bounds": bounds})


@dataclass(frozen=True, kw_only=True)
class Options:
    """None stands for a field's default. Values are checked, and never converted."""

    def __post_init__(self) -> None:
        given = {}
        for entry in fields(self):
            if (value := getattr(self, entry.name)) is None:
                object.__setattr__(self, entry.name, entry.default)
            elif value is not entry.default:
                given[entry.name] = _builtin(value)
        if given:
            self._check(given)

    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        usual = vars(type(self)())
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def _check(self, given: dict[str, Any]) -> None:
        from pydantic import ValidationError  # which `finback --help` should not wait for

        try:
            _model(self.__class__).model_validate(given)  # type: ignore[arg-type]
        except ValidationError as error:
            (name, *inner), problem = first_problem(error.errors())
            value = f"{getattr(self, str(name))!r:.200}"
            is_part = any(isinstance(step, int) or step == "[key]" for step in inner)
            said = f"is {value}, but each entry {problem}" if is_part else f"{problem}, not {value}"
            raise InputError(f"{name} {said}.", str(name)) from None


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
    """NumPy's numbers, paths and any mapping, as the types that strict validation knows."""
    if isinstance(value, Number) and hasattr(value, "item"):
        return value.item()
    if isinstance(value, Mapping) and depth:
        return {_builtin(key, 0): _builtin(each, 0) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_builtin(each, depth - 1) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
