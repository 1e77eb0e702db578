"""Renders the OpenAPI document as a page that needs no script and no other host."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Finback's API</title>
<link rel="icon" href="static/icon.svg">
<link rel="stylesheet" href="static/base.css">
<link rel="stylesheet" href="static/prose.css">
<body class="prose reference">
<h1>Finback's API</h1>
<p>For tools, the same is in <a href="openapi.json">openapi.json</a>.</p>
{}
"""


def reference_page(document: Schema) -> str:
    return _PAGE.format("\n".join([*_routes(document), *_objects(document)]))


def _routes(document: Schema) -> Iterator[str]:
    yield "<h2>Routes</h2><table><tr><th>Route<th>Takes<th>Gives<th>Notes"
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            takes, gives = route.get("requestBody", {}), route["responses"].get("200", {})
            cells = (_code(f"{method.upper()} {path}"), _body(takes), _body(gives), _notes(route))
            yield "<tr><td>" + "<td>".join(cells)
    yield "</table>"


def _objects(document: Schema) -> Iterator[str]:
    for name, schema in document["components"]["schemas"].items():
        yield f'<h2 id="{name}">{name}</h2><p>{_notes(schema)}</p>'
        yield "<table><tr><th>Field<th>Type<th>Notes"
        for key, field in schema.get("properties", {}).items():
            required = "Required. " if key in schema.get("required", ()) else ""
            yield f"<tr><td>{_code(key)}<td>{_type(field)}<td>{required}{_notes(field)}"
        yield "</table>"


def _body(part: Schema) -> str:
    schema = part.get("content", {}).get("application/json", {}).get("schema")
    return _type(schema) if schema else ""


def _type(schema: Schema) -> str:
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return f'<a href="#{name}">{name}</a>'
    if options := schema.get("anyOf"):
        return " or ".join(_type(each) for each in options if each.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_code, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        return f"list of {_type(schema.get('items', {}))}"
    return str(schema.get("type", "any"))


def _notes(part: Schema) -> str:
    return html.escape(part.get("description", ""))


def _code(value: Any) -> str:
    return f"<code>{html.escape(str(value))}</code>"
