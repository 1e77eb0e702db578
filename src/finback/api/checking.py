"""Checks a finished answer or tool call against its schema, since a grammar cannot enforce every
rule."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from typing import Any

from pydantic import ValidationError

from finback.chat.messages import ToolCall
from finback.chat.rewriting import Schema, normalized
from finback.chat.tools import Tools
from finback.errors import first_problem
from finback.generation.reply import Reply
from finback.options import SamplingParams


def checked(reply: Reply, params: SamplingParams, tools: Tools | None, *, is_whole: bool) -> Reply:
    """Returns the reply with `parsed` set if it obeys its schema, or with `error` if not."""
    if tools and reply.tool_calls:
        errors = (_call_error(call, tools) for call in reply.tool_calls)
        return replace(reply, error=next(filter(None, errors), None))
    if not params.formats:
        return reply
    if not is_whole:
        advice = " Raise max_tokens." * (reply.finish_reason == "length")
        return replace(reply, error=f"The answer was cut off before its form was whole.{advice}")
    if (schema := params.json_schema) is None:
        return reply
    try:
        return replace(reply, parsed=_parsed(schema, reply.text))
    except (ValueError, RecursionError) as error:
        return replace(reply, error=f"The answer breaks its schema: {error!s:.300}.")


def _call_error(call: ToolCall, tools: Tools) -> str | None:
    try:
        _validate(tools.functions.get(call.name, {}).get("parameters", {}), call.arguments)
    except json.JSONDecodeError:
        return f"The call of {call.name} was cut off before its arguments were whole."
    except (ValueError, RecursionError) as error:
        return f"The call of {call.name} breaks its schema: {error!s:.300}."
    return None


def _parsed(schema: Any, text: str) -> Any:
    from finback.chat.schemas import given_schema

    if isinstance(schema, Mapping):
        _validate(given_schema(schema)[0], text)
        return json.loads(text)
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        path, problem = first_problem(error.errors())
        raise ValueError(f"{'.'.join(map(str, path))} {problem}".strip()) from None


def _validate(schema: Schema, text: str) -> None:
    import jsonschema
    import referencing

    # Parse numbers as decimals, since in floats 0.3 is not a multiple of 0.1.
    read = partial(json.loads, parse_float=Decimal)
    exact = read(json.dumps(normalized(schema)))
    exact.pop("$schema", None)
    # An empty registry, so that no reference is ever fetched.
    errors = _validator()(exact, registry=referencing.Registry()).iter_errors(read(text))
    if error := jsonschema.exceptions.best_match(errors):
        raise ValueError(f"at {error.json_path}, {error.message}")


@cache
def _validator() -> Any:
    """Returns a validator class that skips keywords it cannot read: a malformed one, or a pattern
    such as \\p{L}, which Python lacks and the grammar has enforced."""
    import jsonschema
    from referencing.exceptions import Unresolvable

    unreadable = (
        re.error,
        TypeError,
        AttributeError,
        Unresolvable,
        jsonschema.exceptions.UnknownType,
    )

    def lenient(check: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        with suppress(*unreadable):
            yield from check(*arguments) or ()

    standard = jsonschema.Draft202012Validator
    keywords = {name: partial(lenient, check) for name, check in standard.VALIDATORS.items()}
    return jsonschema.validators.extend(standard, keywords)  # type: ignore[no-untyped-call]
