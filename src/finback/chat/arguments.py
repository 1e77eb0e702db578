"""A grammar for a function's arguments, in which an object's keys may come in any order.

llguidance holds keys to the schema's order, so a model that writes a later optional key first can
no longer write an earlier one. Here objects, and what leads to them, get rules of their own, and
llguidance compiles all else.
"""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from finback.chat.schemas import Schema, lark_json
from finback.errors import InputError

_MOST_KEYS = 63  # a rule's parameter has a bit for each key that has been written
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_KEY = r'/"[^"\\\x00-\x1f]*"/'


class ArgumentRules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0
        self._leaves: dict[str, str] = {}  # rules, by their source
        self._root: Schema = {}
        self._references: dict[str, str] = {}  # the rules of the present root's

    def add(self, parameters: Schema | None) -> str:
        """Returns its rule's name. A function has no use for arguments that it does not list."""
        parameters = parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        self._root, self._references = {"type": "object", **closed, **parameters}, {}
        try:
            return self._rule(self._root)
        except RecursionError:
            raise InputError("The schema of a tool is nested too deeply. Simplify it.") from None

    def _rule(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            return self._leaf(schema)
        own = {key: value for key, value in schema.items() if key not in _NOTES | _DEFINITIONS}
        target = self._target(own.get("$ref"))
        if target is not None and all(target.get(k) == own[k] for k in own.keys() - {"$ref"}):
            if own["$ref"] not in self._references:
                self._references[own["$ref"]] = name = self._name()
                self.lines.append(f"{name}: {self._rule(target)}")
            return self._references[own["$ref"]]
        if _has_keys(own):
            if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
                return self._define(" | ".join(map(self._rule, own["anyOf"])))
            if _is_plain_object(own):
                return self._object(own)
            if _is_plain_array(own):
                return self._array(own)
        return self._leaf(own)

    def _object(self, schema: Schema) -> str:
        properties = schema["properties"]
        keys = {key: _literal(json.dumps(key, ensure_ascii=False)) for key in properties}
        members, rest = self._name(), self._name()
        options = [
            f'{keys[key]} ": " {self._rule(value)} {rest}::set_bit({bit}) %if bit_clear({bit})'
            for bit, (key, value) in enumerate(properties.items())
            if value is not False
        ]
        if (others := schema.get("additionalProperties", True)) is not False:
            unlisted = self._name().upper()
            self.lines.append(f"{unlisted}: {_KEY} & ~({' | '.join(keys.values())})")
            options.append(f'{unlisted} ": " {self._rule(others)} {rest}::_')
        whole = "true"
        required = [bit for bit, key in enumerate(properties) if key in schema.get("required", ())]
        for bit in required:
            whole = f"and(bit_set({bit}), {whole})"
        self.lines.append(f"{members}::_ : " + "\n  | ".join(options))
        self.lines.append(
            f'{rest}::_ : "}}" %if {whole}\n  | ", " {members}::_ %if {_room(schema)}'
        )
        return self._define(f'"{{" {members}::0x0' + ("" if required else ' | "{" "}"'))

    def _array(self, schema: Schema) -> str:
        item, least = self._rule(schema["items"]), schema.get("minItems", 0)
        further = schema["maxItems"] - 1 if "maxItems" in schema else ""
        items = item if further == 0 else f'{item} (", " {item}){{{max(least - 1, 0)},{further}}}'
        return self._define(f'"[" ({items}){"" if least else "?"} "]"')

    def _leaf(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, Mapping):
            schema = {"allOf": [schema]}
        if _mentions(schema, "$ref"):  # which must still lead into the function's schema
            schema = {**_rebased(schema), "$defs": {"root": _rebased(self._root)}}
        source = lark_json(schema)
        if source not in self._leaves:
            self._leaves[source] = self._define(source)
        return self._leaves[source]

    def _target(self, reference: Any) -> Schema | None:
        """None unless it is a plain path within the function's schema."""
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else None

    def _define(self, source: str) -> str:
        self.lines.append(f"{(name := self._name())}: {source}")
        return name

    def _name(self) -> str:
        self._count += 1
        return f"value{self._count}"


def _has_keys(schema: Schema) -> bool:
    return _mentions(schema, "properties") or _mentions(schema, "$ref")


def _mentions(schema: Any, keyword: str) -> bool:
    if isinstance(schema, Mapping):
        return keyword in schema or any(_mentions(each, keyword) for each in schema.values())
    return isinstance(schema, list | tuple) and any(_mentions(each, keyword) for each in schema)


def _is_plain_object(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _OBJECT
        and schema.get("type") == "object"
        and isinstance(properties, Mapping)
        and 0 < len(properties) <= _MOST_KEYS
        and any(value is not False for value in properties.values())
        and isinstance(required, list | tuple)
        and all(
            isinstance(key, str) and properties.get(key, False) is not False for key in required
        )
    )


def _is_plain_array(schema: Schema) -> bool:
    least, most = schema.get("minItems", 0), schema.get("maxItems", 1 << 16)
    return (
        schema.keys() <= _ARRAY
        and schema.get("type") == "array"
        and isinstance(schema.get("items"), Mapping)
        and type(least) is type(most) is int
        and max(least, 1) <= most
    )


def _room(schema: Schema) -> str:
    """The condition under which a comma has a key left to lead to."""
    if schema.get("additionalProperties", True) is not False:
        return "true"
    count = sum(value is not False for value in schema["properties"].values())
    return f"bit_count_lt(_, {count})"


def _rebased(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [_rebased(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    own = {key: v if key in ("const", "enum") else _rebased(v) for key, v in schema.items()}
    if isinstance(own.get("$ref"), str) and own["$ref"].split("/")[0] == "#":
        own["$ref"] = "#/$defs/root" + own["$ref"][1:]
    return own


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
