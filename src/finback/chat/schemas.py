"""Reads the JSON schemas that clients send, and reduces them to what a grammar can enforce."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance

from finback.chat.rewriting import (
    BOUNDS,
    NAMED_SUBSCHEMAS,
    SUBSCHEMAS,
    Schema,
    normalized,
    rewritten,
    with_only_listed_keys,
)
from finback.errors import InputError
from finback.tokenizer.tokenizer import valid_text

MAX_SCHEMA_BYTES = 256 << 10  # of an answer's schema or grammar
MAX_TOOL_BYTES = 2 << 20  # of the schemas of all of a request's tools
MAX_PROPERTIES = 1024  # of one object

_ADVICE = "Take that out, or set strict to false."
# With free white space, a model can pad its JSON for ever.
_SPACED = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_COMPACT = _SPACED | {"item_separator": ", ?", "key_separator": ": ?"}
# llguidance knows these, but fails on some of their values: a look-ahead, or a bound of 2**64.
_FRAGILE = {"pattern": "string", "patternProperties": "object"} | dict.fromkeys(BOUNDS, "number")
_KEYWORDS = {"type", "enum", "const", "$ref", "required", "format", "not", "description", "title"}
_KEYWORDS |= {"$schema", "minLength", "maxLength", "minItems", "maxItems"}
_KEYWORDS |= SUBSCHEMAS | NAMED_SUBSCHEMAS | _FRAGILE.keys()

# llguidance's formats allow the year 0, any 29 February and a 60th second; Python's types do not.
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-..|02-([01].|2[0-8]))|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_REAL = {"date": f"^{_DATE}", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}...:..:[0-5]"}


def answer_schema(given: Any) -> Schema:
    """Returns the part of a request's json_schema that a grammar can enforce."""
    schema, strict = given_schema(given)
    return enforceable(schema, "json_schema", strict=strict)


def given_schema(given: Any) -> tuple[Schema, bool]:
    """Returns a request's JSON schema and whether it is strict. `given` is a schema, a pydantic
    class, or one of OpenAI's wrappers around a schema."""
    schema, strict = given if isinstance(given, Mapping) else given.model_json_schema(), False
    if schema.get("type") == "json_object":
        schema = {"type": "object"}
    if schema.get("type") == "json_schema":
        rest = {key: value for key, value in schema.items() if key != "type"}
        schema = rest.get("json_schema", rest) or {"name": ""}
    if isinstance(schema, Mapping) and ("schema" in schema or "strict" in schema):
        strict, about = schema.get("strict") is True, schema.get("description")
        schema = schema.get("schema", schema)
        if about and isinstance(schema, Mapping) and schema:
            schema = {"description": about, **schema}
    is_bare = isinstance(schema, Mapping) and not schema.keys() & _KEYWORDS - {"description"}
    if not isinstance(schema, Mapping) or (is_bare and schema):
        raise InputError(
            "json_schema holds no schema, and would allow any JSON. Give one such as "
            '{"type": "object", "properties": {...}}, or put it under "schema".',
            "json_schema",
        )
    check_size(schema)
    return schema, strict


def enforceable(schema: Schema, what: str, *, strict: bool) -> Schema:
    """Returns the schema without the keywords that a grammar cannot enforce, or refuses it if
    `strict`. The caller has checked its size."""
    param = what if what == "json_schema" else "tools"

    def without_fragile(own: dict[str, Any]) -> dict[str, Any]:
        if isinstance(names := own.get("properties"), Mapping) and len(names) > MAX_PROPERTIES:
            raise InputError(f"{what} has an object of over {MAX_PROPERTIES} properties.", param)
        for key in sorted(own.keys() & _FRAGILE.keys()):
            kind = "integer" if own.get("type") == "integer" else _FRAGILE[key]
            value = own[key]
            probe = dict.fromkeys(value, True) if isinstance(value, Mapping) else value
            if not _fault({"type": kind, key: probe}, lenient=False):
                continue
            if key in BOUNDS and not isinstance(value, int | float) and param != "tools":
                raise InputError(f"{what} has {value!r:.60} as a {key}. Give a number.", param)
            if strict:
                raise InputError(
                    f"{what} is strict, but its {key} cannot be enforced. {_ADVICE}", param
                )
            del own[key]
            if key == "patternProperties":  # otherwise the keys that it allowed would be forbidden
                own.pop("additionalProperties", None)
        return own

    relaxed: Schema = with_only_listed_keys(rewritten(normalized(schema), without_fragile))
    if cause := _fault(relaxed, lenient=True):
        raise InputError(f"{what} is not valid: {cause}", param)
    if strict and (cause := _fault(relaxed, lenient=False)):
        raise InputError(f"{what} is strict, but cannot be enforced: {cause}. {_ADVICE}", param)
    return relaxed


def check_size(schemas: Any, limit: int = MAX_SCHEMA_BYTES) -> None:
    if len(_dumped(schemas)) > limit:
        raise InputError(f"The schemas are larger than {limit >> 10} KiB. Simplify them.")


def lark_json(schema: Schema, *, lenient: bool = True, compact: bool = False) -> str:
    """Returns the Lark expression for JSON that follows the schema. With `compact`, the space
    after a comma or a colon may be left out."""
    options = (_COMPACT if compact else _SPACED) | {"lenient": lenient}
    return f"%json {_dumped({**rewritten(schema, _with_real_dates), 'x-guidance': options})}"


def compiles(schema: Schema) -> bool:
    return not _fault(schema, lenient=True)


def _fault(schema: Schema, *, lenient: bool) -> str:
    source = f"start: {lark_json(schema, lenient=lenient)}"
    cause = llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(source))
    return cause.partition("\n")[0].rpartition("JSON schema: ")[2][:300]


def _dumped(value: Any) -> str:
    try:
        return valid_text(json.dumps(value, allow_nan=False, ensure_ascii=False), "A schema")
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A schema must be plain JSON: {error}.") from None


def _with_real_dates(schema: dict[str, Any]) -> dict[str, Any]:
    others = schema.get("allOf", [])
    if isinstance(kind := schema.get("format"), str) and kind in _REAL and isinstance(others, list):
        schema["allOf"] = [*others, {"pattern": _REAL[kind]}]
    return schema
