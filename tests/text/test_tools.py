"""Tool calls: in the prompt, and out of a reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scripted, shared

from finback import LLM, InputError, SamplingParams
from finback.text.answers import final_answer
from finback.text.calls import CallParser, joined
from finback.text.markup import PLAIN, R1
from finback.text.messages import ToolCall
from finback.text.template import JinjaTemplate

MARKERS = [R1.opening, "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", R1.closing]
MARKERS += [*R1.results, *R1.result]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

awkward = st.text('{}"\\<\n`a', max_size=6) | st.sampled_from([PLAIN.tail, PLAIN.trigger, R1.tail])
calls = st.lists(
    st.tuples(st.sampled_from(["f", "get.it"]), st.dictionaries(awkward, awkward, max_size=2)),
    max_size=3,
)


@given(st.sampled_from([PLAIN, R1]), st.text("a <\n", max_size=6), calls, st.data())
def test_calls_are_found_however_the_text_is_cut(markup, before, made, data):
    made = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in made]
    text = before + (markup.write_calls(ToolCall("", *call) for call in made) if made else "")
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    parser, plain, deltas = CallParser(markup), "", []
    for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
        said, more = parser.feed(text[start:stop])
        plain, deltas = plain + said, deltas + more
    assert plain + parser.flush() == (before.rstrip() if made else before)
    assert [(call.name, call.arguments) for call in joined(deltas)] == made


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
    text = llm.tokenizer.decode(
        llm.prompter.for_request(messages, SamplingParams(tools=TOOLS)).tokens
    )
    assert text.index("Be brief.") < text.index('{"name": "add", "parameters"') < text.index("Sum?")
    assert (text.count('"name": "add", "arguments"'), text.count("<tool_response>")) == (3, 3)
    none = SamplingParams(tools=TOOLS, tool_choice="none")
    assert llm.prompter.for_request("Hi", none) == llm.prompter.prompt("Hi")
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
    ("answer", "final"),
    [
        (r"First \boxed{3}, but really $\boxed{x = 1{,}200.50 \text{ dollars}}$. See 7.", "1200.5"),
        (r"\boxed{\dfrac{1}{ 2}}", r"\frac{1}{2}"),
        (r"\boxed{\text{B}}", "B"),
        ("So 9 * 2 = 18.\n#### 18", "18"),
        ("She has $1,500.00 left.", "1500"),
        ("**No**, since 221 = 13 * 17.", "no"),
        ("Of the 3, the answer is **Paris**.", "paris"),
        ("  Blue whale. ", "blue whale"),
    ],
)
def test_what_an_answer_comes_down_to(answer, final):
    assert final_answer(answer) == final
