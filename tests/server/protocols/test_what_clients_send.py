"""Requests as real clients write them, which their users cannot change."""

import json

import ollama
import pytest
from support import scripted
from support.server import serve

from finback import LLM, InputError, SamplingParams
from finback.chat.messages import Message, read_messages
from finback.chat.truncation import turns_to_drop, without_turns

HI = {"role": "user", "content": "Hi"}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
PNG = "data:image/png;base64,AAAA"
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
IMAGE_RESULTS = {
    "/v1/chat/completions": {
        "messages": [
            HI,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": PNG}}]},
        ]
    },
    "/v1/messages": {
        "thinking": {"type": "adaptive"},
        "messages": [
            HI,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "add"}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [ANTHROPIC_IMAGE]}]},
        ],
    },
    "/v1/responses": {
        "input": [
            HI,
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "output": [{"type": "input_image", "image_url": PNG}]},
        ]
    },
    "/api/chat": {
        "stream": False,
        "messages": [
            HI,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "images": ["AAAA"]},
        ],
    },
}


def events(response):
    lines = (line[6:] for line in response.text.splitlines() if line.startswith("data: {"))
    return list(map(json.loads, lines))


@pytest.mark.parametrize("path", IMAGE_RESULTS)
def test_an_image_in_a_tool_result_does_not_end_the_session(server, path):
    response = server.call(path, {"model": "caller", **IMAGE_RESULTS[path]})
    assert response.status == 200 and "It is done." in response.text


def test_the_model_is_told_of_an_image_unless_the_user_can_still_remove_it():
    pasted = {"role": "user", "content": [{"type": "text", "text": "See"}, {"type": "image_url"}]}
    with pytest.raises(InputError, match="read only text"):
        read_messages([pasted])
    assert read_messages([pasted, HI])[0].content.startswith("See\n[An image was left out")
    assert "An image" in read_messages([{"role": "tool", "content": "x"}, pasted])[1].content


def test_a_thought_sent_back_under_its_own_role_joins_its_answer(server):
    chat = [HI, {"role": "thinking", "content": "Hm."}, {"role": "assistant", "content": "Yes"}, HI]
    assert read_messages(chat)[1:] == [Message("assistant", "Yes", "Hm."), Message("user", "Hi")]
    assert server.call("/v1/chat/completions", {"model": "talker", "messages": chat}).status == 200


def test_the_ollama_clients_union_types_are_enforced(server):
    def add(a: int | float, b: int | None = None) -> float:
        """Adds two numbers."""

    [call] = server.ollama().chat("caller", [HI], tools=[add]).message.tool_calls
    assert call.function.arguments == {"a": 2, "b": 3}
    schema = {"properties": {"a": {"type": "number, integer"}, "b": {"type": "str", "enum": None}}}
    params = SamplingParams(tools=[{"name": "f", "parameters": schema}])
    [tool] = (
        LLM("smollm2-135m", load_format="dummy", lazy=True)
        .prompter.prompt("x", params)
        .tools.listed
    )
    wanted = {"a": {"type": ["number", "integer"]}, "b": {"type": "string"}}
    assert tool["function"]["parameters"]["properties"] == wanted


@pytest.mark.parametrize(
    "odd",
    [
        {"name": "go", "parameters": {"type": "", "properties": None, "required": None}},
        {"name": "dangling", "parameters": {"properties": {"a": {"$ref": "#/$defs/gone"}}}},
        {"name": "unknown", "parameters": {"properties": {"a": {"type": "Decimal"}}}},
        {"name": "impossible", "parameters": {"properties": {"a": False}, "required": ["a"]}},
        {"name": "no_choice", "parameters": {"properties": {"a": {"enum": []}}}},
        {"name": "not an identifier"},
        {"name": "list", "parameters": {"type": "array"}},
        {"name": "add"},
    ],
    ids=lambda tool: tool["name"],
)
def test_an_odd_tool_fails_a_request_only_if_it_is_strict(server, odd):
    def ask(tool):
        tools = [{"type": "function", "function": each} for each in (ADD, tool)]
        body = {"model": "caller", "messages": [HI], "tools": [*tools, {"type": "web_search"}]}
        return server.call("/v1/chat/completions", body)

    assert ask(odd).json["choices"][0]["finish_reason"] == "tool_calls"
    assert ask(odd | {"strict": True}).status == (
        200 if odd["name"] in ("go", "no_choice") else 400
    )


def test_hundreds_of_tools(tmp_path):
    fields = {
        f"field_{i}": {"type": "string", "description": "What it means. " * 9} for i in range(8)
    }
    schema = {"type": "object", "properties": fields, "required": ["field_0"]}
    tools = [{"name": f"mcp__server__tool_{i}", "input_schema": schema} for i in range(400)]
    with LLM(scripted.save_caller(tmp_path, "add", {"a": 2}), lazy=True) as llm:
        params = SamplingParams(tools=[*tools, ADD], truncate_prompt_tokens=9)
        assert [call.name for call in llm.chat("Hi", params).tool_calls] == ["add"]


def test_a_name_is_found_in_any_letter_case(server):
    assert server.ollama().chat("TALKER:Latest", [HI]).message.content == '{"a": 13}'


def test_the_context_of_generate_goes_on_like_a_chat(server):
    client, options = server.ollama(), {"num_predict": 9, "temperature": 0}
    first = client.generate("talker", "Hi", think=False)
    second = client.generate("talker", "More", context=first.context, think=False, options=options)
    text = server.call("/detokenize", {"model": "talker", "tokens": second.context}).json["prompt"]
    turn = '<｜Assistant｜><think>\n\n</think>\n\n{"a": 13}'
    assert (
        text
        == f"<｜begin▁of▁sentence｜><｜User｜>Hi{turn}<｜end▁of▁sentence｜><｜User｜>More{turn}"
    )
    with pytest.raises(ollama.ResponseError, match="context holds"):
        client.generate("talker", "More", context=[10**9])


@pytest.mark.parametrize("field", ["grammar", "guided_grammar", "ebnf"])
def test_a_gbnf_grammar_holds_the_answer(server, field):
    grammar = 'root ::= answer "!"  # as llama.cpp writes it\nanswer ::= ("yes" | "no") [0-9]{2}'
    body = {"model": "random", "messages": [HI], field: grammar, "think": "off", "seed": 1}
    text = server.call("/v1/chat/completions", body).json["choices"][0]["message"]["content"]
    assert text[:-3] in ("yes", "no") and text[-3:-1].isdecimal() and text[-1] == "!"
    refused = server.call("/v1/chat/completions", body | {field: "root ::= missing"})
    assert refused.status == 400 and "grammar" in refused.text


@pytest.mark.parametrize(
    ("agent", "wanted"),
    [
        ("Zed/0.220.3 (linux; x86_64)", {"reasoning_content"}),
        ("curl/8", {"reasoning_content", "reasoning"}),
    ],
)
def test_zed_gets_each_thinking_token_once(server, agent, wanted):
    body = {"model": "talker", "messages": [HI], "stream": True}
    chunks = events(server.call("/v1/chat/completions", body, {"User-Agent": agent}))
    assert {key for c in chunks for key in c["choices"][0]["delta"] if "reason" in key} == wanted


@pytest.mark.parametrize(
    ("agent", "fields", "kind"),
    [
        ("ai-sdk/openai/3.0.1 runtime/node", {}, "reasoning_summary_text"),
        ("curl/8", {"reasoning": {"summary": "auto"}}, "reasoning_summary_text"),
        ("curl/8", {}, "reasoning_text"),
    ],
)
def test_a_thought_streams_once_in_the_form_that_its_client_reads(server, agent, fields, kind):
    body = {"model": "talker", "input": "Hi", "stream": True, **fields}
    *stream, last = events(server.call("/v1/responses", body, {"User-Agent": agent}))
    deltas = [each for each in stream if "reasoning" in each["type"] and "delta" in each]
    assert {each["type"] for each in deltas} == {f"response.{kind}.delta"}
    item, text = last["response"]["output"][0], "".join(each["delta"] for each in deltas)
    assert text == item["summary"][0]["text"] == item["content"][0]["text"] == "Let me see."


def test_sizes_take_units_and_ps_gives_the_memory_in_use(tiny_model):
    models = [tiny_model("qwen2"), tiny_model("qwen3")]
    with serve(models, "--max-memory", "2GB", "--prompt-cache-size", "1GiB") as server:
        assert "within 2.00 GB" in server.log
        server.ollama().generate(str(models[0]), "Hi", options={"num_predict": 1})
        [loaded], listed = server.ollama().ps().models, server.ollama().list().models[0]
        assert listed.size <= loaded.size < 2 * listed.size


def test_truncation_keeps_the_start_of_the_prompt_for_several_turns():
    chat, starts = [Message("system", "s")], []
    for turn in range(200):
        chat.append(Message("user", str(turn)))
        kept = without_turns(chat, turns_to_drop(chat, lambda m: 10 * len(m), 1000, None))
        assert kept[0] == chat[0] and kept[-1] == chat[-1] and min(len(chat), 55) <= len(kept) <= 75
        starts.append(kept[1].content)
        chat.append(Message("assistant", "a"))
    assert len(set(starts)) < 30
