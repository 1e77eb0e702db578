"""How an option is declared: with the rule that its values obey, and its help."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple, get_args

from finback.errors import InputError


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def number(low: float, high: float, *, above: bool = False) -> Rule:
    wanted = f"a number above {low:g} and up to" if above else f"a number from {low:g} to"
    return Rule(
        f"{wanted} {high:g}",
        lambda x: _is(x, Real) and low <= x <= high and not (above and x == low),
    )


def integer(low: float = -math.inf, high: float = math.inf) -> Rule:
    bounds = f" from {low} to {high}" if high < math.inf else f" of {low} or more"
    return Rule(
        "a whole number" + bounds * (low > -math.inf),
        lambda x: _is(x, Integral) and low <= x <= high,
    )


def one_of(choices: Any) -> Rule:
    return Rule("one of " + ", ".join(get_args(choices)), lambda x: x in get_args(choices))


def list_of(wanted: str, holds: Callable[[Any], bool], least: int = 0) -> Rule:
    return Rule(
        wanted, lambda x: isinstance(x, list | tuple) and len(x) >= least and all(map(holds, x))
    )


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


FLAG = Rule("true or false", lambda x: isinstance(x, bool))
TEXT = Rule("text", lambda x: isinstance(x, str | os.PathLike))
OBJECT = Rule("a JSON object", lambda x: isinstance(x, dict))
NAMES = list_of("a list of names", lambda name: isinstance(name, str))


def option(rule: Rule, help: str, default: Any = None, short: str | None = None) -> Any:
    return field(default=default, metadata={"rule": rule, "help": help, "short": short})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its rule."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, rule = getattr(self, entry.name), entry.metadata["rule"]
            if value is None:
                object.__setattr__(self, entry.name, entry.default)
            elif not rule.holds(value):
                raise InputError(f"{entry.name} must be {rule.wanted}, not {value!r}.")
