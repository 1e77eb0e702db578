"""The harmony format in the shell and in every protocol, through each one's own client."""

import json

import pytest
from support import chat_formats
from support.chat_formats import PARAMETERS, SPEECHES, TOOLS
from support.protocols import SEVEN
from support.rig import in_process
from support.shell import finback

from finback import SamplingParams

QUESTION, THOUGHT, ARGUMENTS = {"role": "user", "content": "Well?"}, "Let me see it.", {"b": "3"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It calls `add` if it has tools, and else it answers."""
    thought, answer, call = SPEECHES["gpt-oss"]
    return chat_formats.save(tmp_path_factory.mktemp("oss") / "m", "gpt-oss", thought, call, answer)


@pytest.fixture(scope="module")
def served(folder, shared_home):
    with in_process(folder, precision="fp32") as rig:
        rig.load()
        rig.model = str(folder)
        yield rig


@pytest.fixture
def prompts(served, monkeypatch):
    """The text of each that the server has made."""
    llm, made = served.service.manager.instances[0].llm, []
    make = llm.prompter.prompt

    def recording(messages, params=None, system=None):
        prompt = make(messages, params or SamplingParams(), system)
        made.append(llm.tokenizer.decode(prompt.tokens))
        return prompt

    monkeypatch.setattr(llm.prompter, "prompt", recording)
    return made


def check_second_turn(prompts, question="Well?"):
    assert all("Reasoning: high\n" in prompt for prompt in prompts)
    assert prompts[-1].endswith(
        f"{question}<|end|><|start|>assistant<|channel|>analysis<|message|>{THOUGHT}<|end|>"
        '<|start|>assistant to=functions.add<|channel|>commentary json<|message|>{"b": "3"}<|call|>'
        '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"5"<|end|>'
        "<|start|>assistant"
    )


def test_chat_completions(served, prompts):
    chat, asked = (
        served.openai().chat.completions,
        {"model": served.model, "reasoning_effort": "high"},
    )
    with chat.stream(messages=[QUESTION], tools=[strict(TOOLS[0])], **asked) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
    form = {"type": "json_schema", "json_schema": {"name": "seven", "schema": SEVEN}}
    messages = [QUESTION, choice.message.model_dump(exclude_none=True), result]
    reply = chat.create(messages=messages, response_format=form, **asked).choices[0].message
    assert (reply.reasoning, json.loads(reply.content)) == (THOUGHT, {"a": 7})
    check_second_turn(
        prompts, f"Well?\n\nAnswer with JSON that follows this schema:\n{json.dumps(SEVEN)}"
    )


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def test_responses(served, prompts):
    create, asked = (
        served.openai().responses.create,
        {"model": served.model, "reasoning": {"effort": "high"}},
    )
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    first = create(input="Well?", tools=tools, tool_choice="required", **asked)
    thought, call = first.output
    assert (thought.content[0].text, json.loads(call.arguments)) == (THOUGHT, ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
    assert create(input=[QUESTION, thought, call, result], **asked).output_text == '{"a": 13}'
    check_second_turn(prompts)


def test_messages(served, prompts):
    create, asked = served.anthropic().messages.create, {"model": served.model, "max_tokens": 200}
    assert [block.text for block in create(messages=[QUESTION], **asked).content] == ['{"a": 13}']
    prompts.clear()
    asked |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    tools, named = [{"name": "add", "input_schema": PARAMETERS}], {"type": "tool", "name": "add"}
    thought, call = create(messages=[QUESTION], tools=tools, tool_choice=named, **asked).content
    assert (thought.thinking, call.input) == (THOUGHT, ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "5"}
    turns = [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result]},
    ]
    assert create(messages=[QUESTION, *turns], **asked).content[-1].text == '{"a": 13}'
    check_second_turn(prompts)


def test_ollama(served, prompts):
    chat = served.ollama().chat
    first = chat(served.model, [QUESTION], tools=TOOLS, think="high").message
    assert (first.thinking, first.tool_calls[0].function.arguments) == (THOUGHT, ARGUMENTS)
    result = {"role": "tool", "tool_name": "add", "content": "5"}
    chunks = chat(served.model, [QUESTION, first, result], think="high", stream=True)
    assert "".join(chunk.message.content for chunk in chunks) == '{"a": 13}'
    check_second_turn(prompts)


@pytest.mark.slow
def test_the_shell(folder, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8")
    flags = ["--tools", tools, "--reasoning-effort", "low"]
    done = finback("run", folder, "Well?", "-p", "fp32", *flags)
    assert json.loads(done.stdout)["name"] == "add" and "<|" not in done.stdout + done.stderr
