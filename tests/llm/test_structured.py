"""Schemas on real weights, judged by a validator that we did not write."""

import json

import jsonschema
import pytest

from finback import LLM, SamplingParams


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
