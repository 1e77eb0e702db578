"""Ollama's API, through its client."""

import json
import time

import ollama
import pytest

QUESTION = [{"role": "user", "content": "Well?"}]


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@pytest.fixture(params=["whole", "streamed"])
def ask(server, request):
    def chat(model="talker", messages=QUESTION, **more):
        if request.param == "whole":
            return server.ollama().chat(model, messages, **more)
        *_, last = parts = list(server.ollama().chat(model, messages, stream=True, **more))
        assert [part.done for part in parts].count(True) == last.done == 1
        last.logprobs = [entry for part in parts for entry in part.logprobs or ()]
        last.message = ollama.Message(
            role="assistant",
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts) or None,
            tool_calls=[call for part in parts for call in part.message.tool_calls or ()],
        )
        return last

    return chat


def test_thinking_options_and_counts(ask):
    whole = ask(
        logprobs=True, top_logprobs=2, options={"num_ctx": 9, "seed": -1, "num_predict": -1}
    )
    assert (whole.message.thinking, whole.message.content, whole.done_reason) == (
        "Let me see.",
        '{"a": 13}',
        "stop",
    )
    assert (
        len(whole.logprobs) == whole.eval_count and whole.total_duration > whole.eval_duration > 0
    )
    assert ask(think=False).message.thinking is None and ask(think="high").message.thinking
    assert ask(options={"num_predict": 2}).done_reason == "length"
    assert ask(options={"stop": [" 13"]}).message.content == '{"a":'
    schema = {
        "type": "object",
        "properties": {"a": {"const": 7}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert json.loads(ask(format=schema).message.content) == {"a": 7}


def test_a_tool_loop(ask):
    first = ask("caller", tools=[add]).message
    [call] = first.tool_calls
    assert (call.function.name, add(**call.function.arguments)) == ("add", 5)
    turns = [*QUESTION, first, {"role": "tool", "tool_name": "add", "content": "5"}]
    assert ask("caller", turns, tools=[add]).message.content == "It is done."


def test_generate(server):
    client = server.ollama()
    reply = client.generate("talker", "Well?", system="Be brief.")
    assert (reply.thinking, reply.response) == ("Let me see.", '{"a": 13}')
    pieces = client.generate("talker", "<｜Assistant｜>", raw=True, stream=True)
    assert "".join(piece.response for piece in pieces).startswith("<think>\nLet me see.")


def test_errors_and_overflow(ask, server):
    long = [{"role": role, "content": "x" * 300} for role in ("user", "assistant") * 9] + QUESTION
    for status, cause, asked in (
        (404, "There is no model 'llama3'", {"model": "llama3"}),
        (400, "maximum context length", {"messages": long}),
        (400, "read only text", {"messages": [QUESTION[0] | {"images": [b"png"]}]}),
        (400, "mirostat", {"options": {"mirostat": 2}}),
        (400, "such as", {"keep_alive": "soon"}),
    ):
        with pytest.raises(ollama.ResponseError, match=cause) as caught:
            ask(**asked)
        assert caught.value.status_code == status
    kept = server.call(
        "/api/chat", {"model": "talker", "messages": long, "truncate": True, "stream": False}
    )
    assert 600 < kept.json["prompt_eval_count"] < 2000
    with pytest.raises(ollama.ResponseError, match="makes no embeddings"):
        server.ollama().embed("talker", "x")


def test_what_it_says_of_its_models(server):
    client = server.ollama()
    assert [each.model for each in client.list().models] == ["talker", "caller", "random"]
    shown = client.show("talker:latest")
    assert shown.modelinfo["llama.context_length"] == 2000 and "thinking" in shown.capabilities
    assert client.generate("talker", keep_alive="1h30m").done_reason == "load"
    [talker] = (each for each in client.ps().models if each.model == "talker")
    assert 5300 < talker.expires_at.timestamp() - time.time() < 5401
    assert client.pull("talker").status == "success"
    with pytest.raises(ollama.ResponseError, match="There is no model"):
        client.pull("r1-7b")
    assert server.call("/api/version").json == {"version": "0.13.4"}
