"""Where a reply ends or changes its rules in the middle of a run of drafts."""

import pytest
from support import scripted

from finback import LLM, SamplingParams
from finback.generation.guide import CLOSING_PHRASE

THOUGHT, ANSWER = ["Let", " me", " see", "."], ["4", "2", " or", " so"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("guide"), THOUGHT, ANSWER)


@pytest.mark.parametrize("most", [2, 3, 4, 5, 6, 12])
def test_drafts_past_the_thoughts_end_are_held_to_the_schema(folder, eager_drafts, most):
    """The model drafts for itself, knowing nothing of the schema: all its guesses would stand."""
    params = SamplingParams(json_schema={"enum": [4, 42]}, show_schema=False, temperature=0)
    with LLM(folder, draft_model=folder, num_speculative_tokens=most) as llm:
        free, bound = llm.chat("Go", SamplingParams(temperature=0)), llm.chat("Go", params)
    assert (free.text, bound.reasoning, bound.parsed) == ("42 or so", "Let me see.", 42)
    assert 0 < bound.timings.accepted_tokens < bound.timings.drafted_tokens


def test_nothing_follows_an_end_token_among_the_drafts(folder, eager_drafts):
    with LLM(folder, draft_model=folder, num_speculative_tokens=20) as llm:
        reply = llm.chat("Go", SamplingParams(temperature=0))
    assert (reply.text, reply.finish_reason) == ("42 or so", "stop")
    assert reply.token_ids.index(llm.tokenizer.eos) == len(reply.token_ids) - 1
    assert reply.timings.drafted_tokens > len(reply.token_ids)


def test_a_model_that_ends_its_turn_in_the_thought_still_answers(script):
    llm = LLM(script(THOUGHT, ANSWER, quits=True))
    reply = llm.chat("Go")
    assert (reply.reasoning, reply.text) == ("Let me see.", "42 or so")
    assert (reply.thinking_ended, reply.finish_reason) == ("model", "stop")
    reply = llm.chat("Go", SamplingParams(ignore_eos=True, max_tokens=8))
    assert llm.tokenizer.eos in reply.token_ids and not reply.text


def test_tags_that_the_answer_quotes_are_its_text(script):
    answer = ["Write ", "<think>", " and ", "</", "think", ">", "."]
    reply = LLM(script(THOUGHT, answer)).chat("Go")
    assert (reply.reasoning, reply.text) == ("Let me see.", "".join(answer))


@pytest.mark.parametrize(
    ("options", "thought"),
    [
        ({"think_budget": 2}, f"Let me{CLOSING_PHRASE}"),
        ({"think_budget": 4}, "Let me see."),
        ({"think_budget": 2, "max_tokens": 20}, "Let me"),
    ],
)
def test_a_thought_cut_in_mid_sentence_gets_a_phrase_if_there_is_room(script, options, thought):
    reply = LLM(script([*THOUGHT, " So"], ANSWER)).chat("Go", SamplingParams(**options))
    assert (reply.reasoning, reply.text) == (thought, "42 or so")
