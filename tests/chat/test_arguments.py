"""The grammar of a call's arguments, judged by a validator that we did not write."""

import json
from itertools import permutations, product
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from finback.chat.arguments import ArgumentRules
from finback.generation.grammar import Grammar, Vocabulary


class Span(pydantic.BaseModel):
    b: int = 0
    a: str


class Edit(pydantic.BaseModel):
    c: "Edit | None" = None
    b: list[Span] = pydantic.Field([], max_length=2)
    a: Span | Literal["x"] | int = 0


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"b": INTEGER, "a": TEXT}}
SCHEMAS = [
    {"properties": {"c": INTEGER, "b": INTEGER, "a": TEXT}},
    {"properties": {"b": {}, "a": True, "c": False}, "required": ["a"]},
    {"properties": {"b": INTEGER}, "additionalProperties": TEXT},
    {"properties": {"b": PAIR, "a": {"$ref": "#/properties/b"}}},
    {"properties": {"b": INTEGER, "a": {"allOf": [{"$ref": "#/properties/b"}], "minimum": 1}}},
    {"properties": {"a": {"type": "array", "items": PAIR, "minItems": 1, "maxItems": 1}}},
    {"properties": {"a": {"anyOf": [PAIR | {"required": ["b"]}, {"$ref": "#"}]}}},
    {"$ref": "#/$defs/p", "$defs": {"p": PAIR}},
    Edit.model_json_schema(),
]

keys = st.sampled_from("abc")
values = st.recursive(
    st.sampled_from([0, 1, "x", None]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def allows(llm):
    vocabulary = Vocabulary(llm.tokenizer, llm.config.vocab_size, tiny.MARKERS.eos)

    def compiled(schema):
        rules = ArgumentRules()
        source = "\n".join([f'start: {rules.add(schema)} "."', *rules.lines])
        grammar = Grammar(vocabulary, "lark", source)
        return lambda value: grammar.restart(json.dumps(value, ensure_ascii=False) + ".")

    return compiled


@pytest.mark.parametrize("schema", SCHEMAS)
def test_exactly_the_valid_arguments_are_allowed(allows, schema):
    closed = {"type": "object", "additionalProperties": "properties" not in schema} | schema
    allowed, validator = allows(schema), jsonschema.Draft202012Validator(closed)

    @given(st.dictionaries(keys, values))
    def check(arguments):
        assert allowed(arguments) == validator.is_valid(arguments)

    check()
    for a, b in product([0, 1, "x", "y"], repeat=2):
        assert allowed({"a": a, "b": b}) == validator.is_valid({"a": a, "b": b})


def test_each_of_several_objects_that_begin_alike_can_be_written(allows):
    other = {"type": "object", "properties": {"a": {"enum": ["x", 1]}, "b": TEXT}}
    allowed = allows({"properties": {"c": {"anyOf": [PAIR, other]}}})
    pairs = product(["x", "y", 1], [0, "z"])
    valid = [(a, b) for a, b in pairs if allowed({"c": {"a": a, "b": b}})]
    assert valid == [("x", 0), ("x", "z"), ("y", 0), (1, "z")]


def test_arguments_come_in_any_order_at_any_depth(allows):
    lines = {"end_line": INTEGER, "start_line": INTEGER, 'é "x"': TEXT}
    flat = {"type": "object", "properties": lines}
    allowed = allows({"properties": lines | {"more": {"type": "array", "items": flat}}})
    for order in permutations({"end_line": 9, "start_line": 1, 'é "x"': "a"}.items()):
        assert allowed(dict(order))
        assert allowed({"more": [dict(order)] * 2, **dict(order)})
    assert allows(Edit.model_json_schema())({"a": {"a": "x", "b": 1}, "c": {"a": 1, "c": None}})


def test_every_one_of_many_required_arguments_is_needed(allows):
    for count in (63, 64):
        names = [f"argument{i}" for i in range(count)]
        schema = {"properties": dict.fromkeys(names, INTEGER), "required": names}
        assert allows(schema)(dict.fromkeys(names, 1))
        assert not allows(schema)(dict.fromkeys(names[1:], 1))
