"""Resolves `$ref` in a JSON schema, and strips its annotations."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_NOTES |= {"$defs", "definitions"}


def without_notes(schema: Any) -> dict[str, Any] | None:
    """Returns a schema without annotations such as its title, or None if it is not an object."""
    if not isinstance(schema, Mapping):
        return None
    return {key: value for key, value in schema.items() if key not in _NOTES}


def resolved(schema: Any, root: Schema) -> Any:
    """Returns the target of a schema that is only a `$ref` into `root`, or else the schema."""
    own = without_notes(schema) or {}
    reference = own.pop("$ref", None)
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return schema
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    says_no_more = isinstance(target, Mapping) and all(target.get(k) == own[k] for k in own)
    return target if says_no_more else schema
