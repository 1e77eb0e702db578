"""Tool calls: in the prompt, and out of a reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scripted, shared

from finback import LLM, InputError, SamplingParams
from finback.chat.formats import deepseek_r1, hermes
from finback.chat.messages import ToolCall
from finback.chat.openings import Openings
from finback.chat.template import JinjaTemplate
from finback.generation.calls import CallParser, joined

HERMES, R1 = hermes.FORMAT.calls, deepseek_r1.FORMAT.calls
MARKERS = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
]
MARKERS += ["<｜tool▁calls▁end｜>", *R1.results, *R1.result]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
NAMES = ["f", "get.it"]

awkward = st.text('{}"\\<\n`a', max_size=6) | st.sampled_from(
    [HERMES.last, HERMES.trigger, R1.last]
)
calls = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(awkward, awkward, max_size=2)), max_size=3
)


def parsed(text, data, markup=HERMES):
    """The answer and the calls, from the text in arbitrary pieces."""
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    parser, plain, deltas = CallParser(Openings(markup, NAMES)), "", []
    for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
        said, more = parser.feed(text[start:stop])
        plain, deltas = plain + said, deltas + more
    return plain + parser.flush(), [(call.name, call.arguments) for call in joined(deltas)]


@given(st.sampled_from([HERMES, R1]), st.text("a <\n{[", max_size=6), calls, st.data())
def test_calls_are_found_however_the_text_is_cut(markup, before, made, data):
    made = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in made]
    text = before + (markup.write_calls(ToolCall("", *call) for call in made) if made else "")
    assert parsed(text, data, markup) == (before.rstrip() if made else before, made)


@given(
    st.sampled_from(["%s", "```json\n%s\n```", "```\n%s\n```"]),
    st.sampled_from(["each", "together", "list"]),
    st.sampled_from([None, 2]),
    calls.filter(bool),
    st.sampled_from(["", "Done."]),
    st.data(),
)
def test_bare_and_fenced_calls_are_found(wrap, layout, indent, made, after, data):
    objects = [{"name": name, "arguments": arguments} for name, arguments in made]
    each = [json.dumps(call, indent=indent) for call in objects]
    text = {
        "each": "\n".join(wrap % call for call in each),
        "together": wrap % "\n".join(each),
        "list": wrap % json.dumps(objects, indent=indent),
    }[layout]
    plain, found = parsed(f"Let me see.\n{text}\n{after}", data)
    assert [(name, json.loads(arguments)) for name, arguments in found] == made
    assert plain == f"Let me see.\n{after}".strip()


@given(
    st.sampled_from(
        [
            '{"name": "unlisted", "arguments": {}}',
            '```json\n{"name": "f", "age": 3}\n```',
            "```python\nx = [{}]\n```",
            '{"name": "f", "argum',
        ]
    ),
    st.data(),
)
def test_other_json_stays_in_the_answer(text, data):
    assert parsed(text, data) == (text, [])


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "add", "arguments": arguments}}


HISTORY = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "tool_calls": [call("a", '{"x": 1}'), call("b", "{}")]},
    {"role": "tool", "tool_call_id": "a", "content": "one"},
    {"role": "tool", "tool_call_id": "b", "content": "two"},
    {"role": "assistant", "content": "", "tool_calls": [call("c", "{}")]},
    {"role": "tool", "tool_call_id": "c", "content": "three"},
]


def test_history_is_written_as_r1_0528s_own_template_writes_it(script):
    official = shared.text("model-cards/DeepSeek-R1-0528/chat_template.jinja")
    llm = LLM(script(["Hm"], ["Yes"], template=official, tool_markers=MARKERS), lazy=True)
    template = JinjaTemplate(official, llm.tokenizer)
    later = [{"role": "assistant", "content": "6"}, {"role": "user", "content": "Sure?"}]
    for messages in (HISTORY[:4], HISTORY, HISTORY + later):
        wanted = template.run(messages=messages, add_generation_prompt=True)
        assert llm.prompter.prompt(messages).tokens == llm.tokenizer.encode(wanted)
    swapped = [*HISTORY[:2], HISTORY[3], HISTORY[2]]
    assert llm.prompter.prompt(swapped) == llm.prompter.prompt(HISTORY[:4])


def test_a_distill_is_told_of_its_tools_and_loses_no_call_or_result(script):
    llm = LLM(script(["Hm"], ["Yes"]), lazy=True)
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY]
    text = llm.tokenizer.decode(llm.prompter.prompt(messages, SamplingParams(tools=TOOLS)).tokens)
    assert text.index("Be brief.") < text.index('{"name": "add", "parameters"') < text.index("Sum?")
    assert (text.count('"name": "add", "arguments"'), text.count("<tool_response>")) == (3, 3)
    none = SamplingParams(tools=TOOLS, tool_choice="none")
    assert llm.prompter.prompt("Hi", none) == llm.prompter.prompt("Hi")
    with pytest.raises(InputError, match="Add their results"):
        llm.prompter.prompt(HISTORY[:2])


def test_r1s_markup_is_used_where_the_model_has_it(script):
    answer = ["One moment.", *MARKERS[:2], "function", MARKERS[2], "add", R1.middle, '{"x": 1}']
    answer += ["\n```", *MARKERS[3:5]]
    folder = script(["Hm"], answer, template=scripted.TEMPLATES["0528"], tool_markers=MARKERS)
    reply = LLM(folder).chat("Sum?", SamplingParams(tools=TOOLS))
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "One moment.", "tool_calls")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("add", '{"x": 1}')]


def test_once_a_call_begins_it_is_kept_valid(script):
    llm = LLM(script(["Hm"], ["Well ", "<tool_call> oops", "no such thing"]))
    reply = llm.chat(
        "Sum?", SamplingParams(tools=[{"name": "add"}], temperature=0, parallel_tool_calls=False)
    )
    assert (reply.text, reply.finish_reason) == ("Well", "tool_calls")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("add", "{}")]


@pytest.mark.parametrize(
    "answer",
    [
        ['{"name": "add", "arguments": {"x": 1}}'],
        ["```json\n", '{\n  "name"', ': "add",\n  "arguments":', ' {"x"', ": 1}\n}", "\n```"],
        ["<tool", "_call", ">\n", '{"name": "add", "arguments": {"x": 1}}\n', "</tool", "_call>"],
        ["<tool_call>", '\n{"name": "add", "arguments": {"x": 1}}\n', "</tool_call>"],
    ],
)
def test_a_distills_call_is_taken_however_it_is_spelt(script, eager_drafts, answer):
    folder = script(["Hm"], answer, tool_markers=["<tool_call>", "</tool_call>"])
    with LLM(folder, draft_model=folder) as llm:
        params = SamplingParams(tools=TOOLS, temperature=0)
        reply = llm.chat("Sum?", params)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert [(c.name, c.arguments) for c in reply.tool_calls] == [("add", '{"x": 1}')]
        shown = llm.prompter.prompt(HISTORY, params).tokens
        assert llm.tokenizer.decode(shown).count("<tool_call>") == 4
        assert llm.tokenizer.marker_ids["<tool_call>"] not in shown


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_prose_after_a_call_ends_the_reply_and_forces_no_further_call(script, choice):
    call = HERMES.write_calls([ToolCall("", "add", "{}")])
    llm = LLM(script(["Hm"], [call, "\n", call, "\n", "That", " is all."]))
    params = SamplingParams(tools=TOOLS, tool_choice=choice, temperature=0, max_tokens=99)
    reply = llm.chat("Sum?", params)
    assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("", "tool_calls", 2)
    assert llm.tokenizer.decode(reply.token_ids).endswith("</tool_call>\nThat")


def test_a_bare_call_is_held_to_its_schema_and_to_one_call(script):
    bare = '{"name": "add", "arguments":'
    llm = LLM(script(["Hm"], [bare + " 7", "}\n", bare + " {}}"]))
    params = SamplingParams(tools=[{"name": "add"}], temperature=0, parallel_tool_calls=False)
    reply = llm.chat("Sum?", params)
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("add", "{}")]
