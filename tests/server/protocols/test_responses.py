"""Responses, through OpenAI's client with strict validation."""

import json

import openai
import pytest
from support.protocols import SEVEN

from finback.server import limits
from finback.server.errors import ApiError
from finback.server.protocols.responses.store import ResponseStore, Stored

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "name": "add", "parameters": PARAMETERS, "strict": False}


@pytest.fixture
def client(server):
    return server.openai(_strict_response_validation=True)


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def create(model="talker", input="Well?", **more):
        if request.param == "whole":
            return client.responses.create(model=model, input=input, **more)
        with client.responses.stream(model=model, input=input, **more) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert [e.item.id for e in events if e.type.endswith("item.done")] == [
            i.id for i in response.output
        ]
        assert (
            "".join(e.delta for e in events if e.type.endswith("output_text.delta"))
            == response.output_text
        )
        return response

    return create


def test_thinking_its_effort_and_usage(ask):
    whole = ask()
    assert (whole.output[0].content[0].text, whole.output_text) == ("Let me see.", '{"a": 13}')
    assert whole.status == "completed" and whole.usage.output_tokens_details.reasoning_tokens > 2
    assert [item.type for item in ask(reasoning={"effort": "none"}).output] == ["message"]
    cut = ask(max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_schema_holds(ask):
    form = {"type": "json_schema", "name": "x", "schema": SEVEN, "strict": True}
    assert json.loads(ask(text={"format": form}).output_text) == {"a": 7}


def test_a_tool_loop_by_history_by_id_and_by_references(ask, client):
    first = ask("caller", tools=[ADD, {"type": "web_search"}])
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 2, "b": 3})
    question, result = (
        {"role": "user", "content": "Well?"},
        {"type": "function_call_output", "call_id": call.call_id, "output": "5"},
    )
    replies = [
        ask("caller", [question, *(item.to_dict() for item in first.output), result], tools=[ADD]),
        ask("caller", [result], tools=[ADD], previous_response_id=first.id),
        ask(
            "caller",
            [question, *({"type": "item_reference", "id": i.id} for i in first.output), result],
            tools=[ADD],
        ),
    ]
    assert {(each.output_text, each.usage.input_tokens) for each in replies} == {
        ("It is done.", replies[0].usage.input_tokens)
    }
    assert client.responses.retrieve(first.id).output[-1].call_id == call.call_id
    client.responses.delete(first.id)
    for gone in (first.id, ask(store=False).id):
        with pytest.raises(openai.NotFoundError):
            ask(previous_response_id=gone)


def test_namespaced_and_custom_tools(client):
    def called(tool, **more):
        asked = {
            "model": "random",
            "input": "Go",
            "reasoning": {"effort": "none"},
            "max_output_tokens": 200,
        }
        bias = {"logit_bias": {1: 9, 92: 9}}  # towards a quote and a brace, so that it ends
        return client.responses.create(
            **asked,
            tools=[tool],
            tool_choice="required",
            parallel_tool_calls=False,
            extra_body=bias | {"seed": 0},
        ).output[-1]

    inner = ADD | {"parameters": {"type": "object", "additionalProperties": False}}
    call = called(
        {"type": "namespace", "name": "mcp__maths__", "description": "x", "tools": [inner]}
    )
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__maths__", "add")
    call = called({"type": "custom", "name": "apply_patch"})
    assert (call.type, call.name, type(call.input)) == ("custom_tool_call", "apply_patch", str)


def test_overflow_and_pictures(server, client):
    with pytest.raises(openai.BadRequestError, match="maximum context") as refused:
        client.responses.create(model="talker", input="x" * 3000)
    assert refused.value.code == "context_length_exceeded"
    streamed = server.call(
        "/v1/responses", {"model": "talker", "input": "x" * 3000, "stream": True}
    )
    last = json.loads(streamed.text.strip().rpartition("data: ")[2])
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )
    with pytest.raises(openai.BadRequestError, match="read only text"):
        client.responses.create(
            model="talker", input=[{"role": "user", "content": [{"type": "input_image"}]}]
        )
    with pytest.raises(openai.BadRequestError, match="makes no embeddings"):
        client.embeddings.create(model="talker", input="x")


def test_each_key_keeps_its_own_latest_responses(monkeypatch):
    monkeypatch.setattr(limits, "STORED_RESPONSES", 4000)
    store, stored = ResponseStore(), Stored("x" * 1000, "")
    store.add("other", "theirs", stored)
    for id in "abc":
        store.add("key", id, stored)
    assert store.get("key", "b") is store.get("other", "theirs") is stored
    for id in ("a", "theirs"):
        with pytest.raises(ApiError, match="No response"):
            store.get("key", id)
