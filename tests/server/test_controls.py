"""Budgets, formats, tools and votes, through the official client."""

import json

import openai
import pydantic
import pytest
from support import scripted
from support.server import serve
from support.shell import finback

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    thought = [f" Step {number}." for number in range(80)]
    answer = ['{"', "n", '": ', "17", "}"]
    with serve(
        scripted.save(tmp_path_factory.mktemp("script"), thought, answer, ponder=True)
    ) as it:
        yield it


@pytest.fixture(scope="module")
def real(smollm):
    with serve(smollm) as running:
        yield running


def create(server, **fields):
    return server.openai().chat.completions.create(model="", messages=QUESTION, extra_body=fields)


@pytest.mark.parametrize(
    ("fields", "why", "steps"),
    [
        ({"thinking_token_budget": 10}, "budget", 8),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}, "think_budget": 50}, "budget", 4),
        ({"reasoning_effort": "minimal"}, "budget", 205),
        ({"reasoning_effort": "max", "thinking_token_budget": -1}, "loop", 400),
    ],
)
def test_the_reply_says_why_thinking_ended(server, fields, why, steps):
    [choice] = create(server, **fields).choices
    assert (choice.thinking_ended, choice.message.content) == (why, '{"n": 17}')
    assert choice.message.reasoning.count("Step") == steps


def test_a_route_has_the_model_answer_now(server):
    stream = server.openai().chat.completions.create(
        model="", messages=QUESTION, stream=True, extra_body={"close_loops": False}
    )
    route = f"/v1/chat/completions/{next(stream).id}/answer_now"
    assert server.call(route, {}).status == 204
    *_, last = stream
    assert (last.choices[0].thinking_ended, last.choices[0].finish_reason) == ("user", "stop")
    assert server.call("/v1/chat/completions/other/answer_now", {}).status == 404


def test_each_way_of_asking_for_a_form(server):
    class Number(pydantic.BaseModel):
        n: int

    parsed = server.openai().chat.completions.parse(
        model="", messages=QUESTION, response_format=Number
    )
    assert parsed.choices[0].message.parsed == Number(n=17)
    for fields, text in (
        ({"response_format": {"type": "json_object"}}, '{"n": 17}'),
        ({"guided_json": '{"const": 4}'}, "4"),
        ({"structured_outputs": {"choice": ["only"]}}, "only"),
        ({"guided_regex": "ab{3}"}, "abbb"),
    ):
        assert create(server, think_budget=5, **fields).choices[0].message.content == text
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "whale"}}}},
        {"response_format": {"type": "json_object"}, "guided_json": {}},
        {"structured_outputs": {"grammar": "x"}},
    ):
        with pytest.raises(openai.BadRequestError):
            create(server, **fields)


def test_votes_come_with_their_share_streamed_and_not(server):
    fields = {"votes": 4, "think_budget": 5, "temperature": 0.6}
    whole = create(server, **fields)
    assert whole.choices[0].vote == {"answer": '{"n": 17}', "share": 1, "counts": {'{"n": 17}': 4}}
    assert (
        whole.usage.completion_tokens == 4 * create(server, think_budget=5).usage.completion_tokens
    )
    stream = server.openai().chat.completions.create(
        model="", messages=QUESTION, stream=True, extra_body=fields
    )
    pieces = [chunk.choices[0] for chunk in stream]
    assert "".join(piece.delta.content or "" for piece in pieces) == '{"n": 17}'
    assert pieces[-1].vote == whole.choices[0].vote


def test_eval_takes_a_budget_and_votes(server, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text('{"question": "?", "answer": "#### 17"}\n')
    before = server.metric("generation_tokens_total")
    flags = ["--chat", "--votes", 3, "--think-budget", 5, "--data", data, "--json"]
    report = json.loads(finback("eval", "gsm8k", "--base-url", server.url, *flags).stdout)
    assert report["flexible"]["correct"] == 1
    assert server.metric("generation_tokens_total") - before == 3 * (4 + 3 + 6)


def test_a_required_call_makes_a_round_trip(real):
    given = {"model": "", "tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 80}
    first = given | {"messages": QUESTION, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = real.openai().chat.completions.create(**first).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )

    with real.openai().chat.completions.stream(**first) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (
        "weather",
        call.function.arguments,
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Oslo today."}
    messages = [*QUESTION, choice.message, result]
    answer = real.openai().chat.completions.create(**given, messages=messages, tool_choice="none")
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls
    plain = [*QUESTION, choice.message.model_dump(), result]
    tokens = real.call("/tokenize", {"messages": plain}).json["tokens"]
    prompt = real.call("/detokenize", {"tokens": tokens}).json["prompt"]
    assert prompt.index(call.function.arguments) < prompt.index(result["content"])
    assert answer.usage.prompt_tokens == len(tokens)


def test_a_named_function_is_the_one_called(real):
    reply = real.openai().chat.completions.create(
        model="", messages=QUESTION, tools=[WEATHER, CLOCK], tool_choice=CLOCK
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEATHER]},
        {"chat_template_kwargs": {"preserve_thinking": True}, "add_generation_prompt": False},
        {"continue_final_message": True},
    ],
)
def test_tokenize_gives_the_prompt_that_a_chat_with_those_fields_gets(real, fields):
    plain, given = (real.call("/tokenize", {"messages": QUESTION} | f).json for f in ({}, fields))
    assert create(real, max_tokens=1, **fields).usage.prompt_tokens == given["count"]
    assert given["count"] != plain["count"]
