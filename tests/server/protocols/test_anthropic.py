"""Messages, through Anthropic's client with strict validation."""

import anthropic
import pytest
from support.protocols import SEVEN
from support.server import serve

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"name": "add", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
QUESTION, THINKS = [{"role": "user", "content": "Well?"}], {"type": "adaptive"}


@pytest.fixture(params=["whole", "streamed"])
def ask(server, request):
    def create(model="talker", messages=QUESTION, max_tokens=100, **more):
        asked = {"model": model, "messages": messages, "max_tokens": max_tokens, **more}
        if request.param == "whole":
            return server.anthropic().messages.create(**asked)
        with server.anthropic().messages.stream(**asked) as stream:
            return stream.get_final_message()

    return create


def said(message):
    return [getattr(block, block.type) for block in message.content]


def test_it_thinks_only_when_asked_and_within_its_budget(ask):
    assert said(ask()) == said(ask(thinking={"type": "disabled"})) == ['{"a": 13}']
    whole = ask(thinking=THINKS)
    assert said(whole) == ["Let me see.", '{"a": 13}'] and whole.stop_reason == "end_turn"
    assert said(ask(thinking=THINKS | {"display": "omitted"})) == ['{"a": 13}']
    cut = ask(thinking={"type": "enabled", "budget_tokens": 1}, max_tokens=30)
    assert "see" not in cut.content[0].thinking and cut.content[-1].type == "text"


def test_why_it_stopped_and_what_it_used(ask, server):
    stopped = ask(stop_sequences=["x", " 1"])
    assert (said(stopped), stopped.stop_reason, stopped.stop_sequence) == (
        ['{"a":'],
        "stop_sequence",
        " 1",
    )
    cut = ask(max_tokens=2)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    counted = server.anthropic().messages.count_tokens(model="talker", messages=QUESTION)
    assert (
        counted.input_tokens - 1 == cut.usage.cache_read_input_tokens
        and cut.usage.input_tokens == 1
    )


def test_a_schema_holds(ask):
    [text] = said(ask(output_config={"format": {"type": "json_schema", "schema": SEVEN}}))
    assert "".join(text.split()) == '{"a":7}'


def test_a_tool_loop(ask):
    first = ask("caller", tools=TOOLS, thinking=THINKS)
    _, call = first.content
    assert (call.name, call.input, first.stop_reason) == ("add", {"a": 2, "b": 3}, "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "5"}],
    }
    turns = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    assert said(ask("caller", turns, tools=TOOLS, thinking=THINKS)) == ["It is done."]


def test_errors_have_its_shape(ask):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 30\d\d tokens > 1999 maximum"
    ):
        ask(messages=[{"role": "user", "content": "x" * 3000}])
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="read only text"):
        ask(messages=[{"role": "user", "content": [picture]}])
    with pytest.raises(anthropic.NotFoundError) as caught:
        ask("claude")
    assert (
        caught.value.body["type"] == "error"
        and caught.value.body["error"]["type"] == "not_found_error"
    )


def test_the_key_may_come_in_its_header_and_guards_every_protocol(script):
    with serve(script(["Hm"], ["Yes"]), "--api-key", "k", "--served-model-name", "m") as server:
        asked = {"model": "m", "messages": QUESTION, "max_tokens": 9}
        assert said(server.anthropic("k").messages.create(**asked)) == ["Yes"]
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic("wrong").messages.create(**asked)
        for path in ("/v1/responses", "/v1/messages/count_tokens", "/api/chat", "/api/pull"):
            assert server.call(path, asked).status == 401
            assert (
                server.call(path, asked, {"Host": "evil.example", "x-api-key": "k"}).status == 403
            )
        assert "API key" in server.call("/api/tags").json["error"]
        assert server.metric("request_success_total") == 1
        server.wait_for(r"POST /v1/messages 200 \S+ prompt=")
