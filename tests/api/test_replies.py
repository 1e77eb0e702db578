"""What a reply says, from scripted checkpoints through the real engine."""

import pytest
from support.scripted import TEMPLATES

from finback import LLM, Delta, SamplingParams

THOUGHT, ANSWER = ["Let", " me", " see", "."], ["It", " is", " 13", "*", "17", "."]


def ask(llm, **settings):
    """The reply, once it is seen to be the same streamed and not."""
    params = SamplingParams(**settings)
    whole, stream = llm.chat("Is 221 prime?", params), llm.stream("Is 221 prime?", params)
    deltas, streamed = list(stream), stream.result()
    assert all(bool(delta.reasoning) != bool(delta.text) for delta in deltas)
    assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
    assert "".join(delta.text for delta in deltas) == whole.text
    assert (streamed.token_ids, streamed.finish_reason) == (whole.token_ids, whole.finish_reason)
    assert streamed.usage.reasoning_tokens == whole.usage.reasoning_tokens
    return whole


def said(reply):
    return reply.reasoning, reply.text, reply.finish_reason


@pytest.mark.parametrize("whole_tags", [True, False])
@pytest.mark.parametrize("template", TEMPLATES)
def test_thinking_under_each_template(script, template, whole_tags):
    llm = LLM(script(THOUGHT, ANSWER, template=TEMPLATES[template], whole_tags=whole_tags))
    shown, hidden, off = (ask(llm, think=think) for think in ("show", "hide", "off"))
    assert said(shown) == ("Let me see.", "It is 13*17.", "stop")
    assert said(hidden) == said(off) == ("", "It is 13*17.", "stop")

    tag = 1 if whole_tags else 3
    opening = len(llm.tokenizer.encode("<think>\n"))  # which is written for the model
    thinking = (0 if template == "later" else opening) + len(THOUGHT) + 1 + tag
    assert shown.usage.reasoning_tokens == hidden.usage.reasoning_tokens == thinking
    assert shown.usage.completion_tokens == thinking + 1 + len(ANSWER) + 1
    assert (off.usage.reasoning_tokens, off.usage.completion_tokens) == (0, len(ANSWER) + 1)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"max_tokens": 3}, ("Let me see", "", "length")),
        ({"stop": "see"}, ("Let me see.", "It is 13*17.", "stop")),
        ({"stop": "3*1"}, ("Let me see.", "It is 1", "stop")),
        ({"stop": [".", "s"]}, ("Let me see.", "It i", "stop")),
        ({"stop": "17.0"}, ("Let me see.", "It is 13*17.", "stop")),
        (
            {"stop": "is 14", "max_tokens": 9, "reserve_answer": False},
            ("Let me see.", "It is", "length"),
        ),
        ({"ignore_eos": True, "max_tokens": 16}, ("Let me see.", "It is 13*17.It is", "length")),
    ],
)
def test_how_a_reply_ends(script, settings, wanted):
    assert said(ask(LLM(script(THOUGHT, ANSWER)), **settings)) == wanted


def test_nothing_is_generated_past_a_stop(script):
    llm = LLM(script(THOUGHT, ANSWER, loop=True))
    tokens = ask(llm, stop=" is").token_ids
    assert len(tokens) == 9
    assert ask(llm, stop_token_ids=tokens[-1:]).text == "It"


def test_characters_that_span_tokens(script):
    whale = "🐋".encode()
    reply = ask(LLM(script([b"a\xc3", b"\xa9"], [whale[:1], whale[1:3], whale[3:] + b"!"])))
    assert said(reply) == ("aé", "🐋!", "stop")


def test_one_token_that_crosses_from_thought_to_answer(script):
    llm = LLM(script(["so</think>Yes"], ["!"], whole_tags=False))
    stream = llm.stream("?", SamplingParams(max_tokens=1))
    assert list(stream) == [Delta(reasoning="so"), Delta(text="Yes")]


def test_raw_prompts_are_not_split(script):
    [reply] = LLM(script(["Hm"], ["Yes"])).generate("<｜Assistant｜>")
    assert said(reply) == ("", "<think>\nHm\n</think>\n\nYes", "stop")


def test_smollm_answers_sensibly(smollm):
    reply = LLM(smollm).chat("What is the capital of France?", SamplingParams(max_tokens=60))
    assert "Paris" in reply.text and reply.reasoning == ""
