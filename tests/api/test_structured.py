"""Schemas on real weights, judged by a validator that we did not write."""

import json
from datetime import date, datetime, time

import jsonschema
import pydantic
import pytest
from support import tiny

from finback import LLM, SamplingParams
from finback.chat.schemas import lark_json
from finback.engine.request import DraftTree
from finback.generation.grammar import Grammar, Vocabulary


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TEXT, SMALL = (
    {"type": "string", "maxLength": 30},
    {"type": "integer", "minimum": -5, "maximum": 120},
)
TREE = record(name=TEXT, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})
SCHEMAS = [
    record(name=TEXT, age=SMALL),
    record(mood={"enum": ["glad", "sad", "größer", 3, None]}, sure={"type": "boolean"}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 5},
    record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        on={"type": "string", "format": "date"},
    ),
    record(
        price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5},
        note={"type": ["null", "string"]},
    ),
    {"anyOf": [record(cat=TEXT), record(dog=SMALL)]},
    record(at={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=SMALL, y=SMALL)}},
    {"type": "array", "prefixItems": [TEXT, {"const": 'a "b"'}], "items": False, "minItems": 2},
    TREE,
    {"type": "object"},
]


@pytest.mark.parametrize("wanted", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_every_reply_that_finishes_is_valid(smollm, wanted):
    valid = asked = 0
    with LLM(smollm) as llm:
        while valid < wanted:
            assert asked < 2 * wanted
            each = (
                SamplingParams(
                    json_schema=schema, temperature=0.8, seed=asked + index, max_tokens=100
                )
                for index, schema in enumerate(SCHEMAS)
            )
            streams = [llm.stream("Describe a pet in one line of JSON.", params) for params in each]
            asked += len(streams)
            for schema, stream in zip(SCHEMAS, streams, strict=True):
                if (reply := stream.result()).finish_reason == "stop":
                    jsonschema.validate(
                        json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker()
                    )
                    assert reply.parsed == json.loads(reply.text)
                    valid += 1
    print(f"{valid} of {asked} finished, and all of those were valid")


@pytest.mark.parametrize("kind", [date, datetime, time])
def test_a_date_or_time_is_allowed_exactly_if_pydantic_can_read_it(llm, kind):
    adapter, tokenizer = pydantic.TypeAdapter(kind), llm.tokenizer
    vocabulary = Vocabulary(tokenizer, llm.config.vocab_size, tiny.MARKERS.eos)
    source = f"start: {lark_json({'type': 'array', 'items': adapter.json_schema()})}"
    grammar = Grammar(vocabulary, "lark", source)
    years = ["0000", "0001", "0400", "1900", "2000", "2023", "2024"]
    dates = [f"{y}-{day}" for y in years for day in ("01-31", "02-28", "02-29", "02-30", "04-31")]
    times = ["23:59:59Z", "23:59:60Z", "24:00:00Z"]
    texts = {date: dates, time: times, datetime: [f"{d}T{t}" for d in dates for t in times]}
    for text in texts[kind]:
        tokens = tokenizer.encode(json.dumps([text]))
        if len(grammar.masks(DraftTree(tokens, range(-1, len(tokens) - 1)))) > len(tokens):
            adapter.validate_python(text)
        else:
            with pytest.raises(pydantic.ValidationError):
                adapter.validate_python(text)
