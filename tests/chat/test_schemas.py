"""Schemas as libraries and clients write them."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest

from finback import InputError, SamplingParams
from finback.chat.schemas import MAX_PROPERTIES

NUMBER = {"type": "integer", "minimum": 7, "maximum": 7}
# What zod writes for an e-mail address, a record and a set of numbers.
UNENFORCEABLE = {
    "pattern": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"},
    "propertyNames": {"type": "object", "propertyNames": {"type": "string"}},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "maximum": {"type": "number", "maximum": 1.7976931348623157e308},
    "format": {"type": "string", "format": "cuid2"},
}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friends: "list[Cat]" = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


TYPES = [
    *(str, int, float, bool, bytes, None, Any, complex, decimal.Decimal, uuid.UUID, pathlib.Path),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, ipaddress.IPv4Network),
    *(list[int], set[str], tuple[int, str], tuple[int, ...], dict[str, int], dict[int, Cat]),
    *(int | str | None, Literal["a", 1], enum.Enum("Colour", "RED BLUE"), Cat),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.SecretStr, pydantic.PositiveInt, pydantic.UUID4),
    *(pydantic.Json, pydantic.Base64Str, pydantic.IPvAnyAddress, pydantic.ByteSize),
    dict[Literal["a", "b"], int],
    dict[pydantic.constr(pattern="^x"), int],
    pydantic.constr(pattern=r"\bword\b", min_length=1, max_length=9),
    pydantic.confloat(gt=0, multiple_of=0.01),
    pydantic.conint(lt=2**64),
    pydantic.conlist(Dog, min_length=1, max_length=3),
    pydantic.condecimal(max_digits=5, decimal_places=2),
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]
UNSHOWN = {"show_schema": False}  # since some would not fit in the tiny model's context


def prepare(llm, **options):
    params = SamplingParams(**UNSHOWN, **options)
    return llm.requests.generation(llm.prompter.prompt("Hi", params), params)


def answer(llm, **options):
    return llm.chat("Hi", SamplingParams(think="off", seed=0, max_tokens=60, **UNSHOWN, **options))


def holding(schema):
    return {"type": "object", "properties": {"n": NUMBER, "x": schema}, "required": ["n"]}


@pytest.mark.parametrize("kind", TYPES, ids=range(len(TYPES)))
def test_what_pydantic_writes_is_accepted(llm, kind):
    model = pydantic.create_model("Arguments", value=(kind, ...))
    tool = {"name": "f", "parameters": model.model_json_schema()}
    assert prepare(llm, tools=[tool], json_schema=model).requests[0].guide


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_the_rest_of_a_schema_is_enforced_unless_it_is_strict(llm, keyword):
    schema = holding(UNENFORCEABLE[keyword])
    assert answer(llm, json_schema=schema).text.startswith('{"n": 7')
    tools = [{"name": "other"}, {"name": "send", "parameters": schema}]
    assert answer(llm, tools=tools, tool_choice="send").tool_calls[0].name == "send"
    with pytest.raises(InputError, match=f"tool send is strict.*{keyword}"):
        prepare(llm, tools=[tools[0], tools[1] | {"strict": True}])
    with pytest.raises(InputError, match=f"json_schema is strict.*{keyword}"):
        prepare(llm, json_schema={"name": "x", "strict": True, "schema": schema})


def test_a_property_may_be_named_like_a_keyword(llm):
    schema = {"properties": {"pattern": NUMBER}, "required": ["pattern"], "type": "object"}
    assert answer(llm, json_schema=schema).text.startswith('{"pattern": 7')


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "n", "strict": True, "schema": NUMBER},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}},
        {"type": "json_schema", "name": "n", "schema": NUMBER},
    ],
)
def test_openais_wrappers_are_taken_off(llm, wrapped):
    assert answer(llm, json_schema=wrapped).parsed == 7


@pytest.mark.parametrize(
    "given", [{"name": "n"}, {"name": "n", "description": "d", "strict": True}, {"age": "int"}]
)
def test_what_is_no_schema_does_not_allow_everything(llm, given):
    with pytest.raises(InputError, match="holds no schema"):
        prepare(llm, json_schema=given)


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_other_names_for_a_tools_schema(llm, key):
    tool = {"name": "f", key: {"properties": {"n": NUMBER}, "required": ["n"]}}
    assert answer(llm, tools=[tool], tool_choice="f").tool_calls[0].arguments == '{"n": 7}'


def test_many_optional_properties_work_or_are_refused_at_once(llm):
    def schema(count):
        properties = {f"key{i}": {"type": "boolean"} for i in range(count)}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    assert answer(llm, json_schema=schema(MAX_PROPERTIES)).text.startswith("{")
    with pytest.raises(InputError, match=f"over {MAX_PROPERTIES} properties"):
        prepare(llm, json_schema=schema(MAX_PROPERTIES + 1))
