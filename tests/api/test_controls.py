"""Every control of the thinking, alone and in pairs, under each of R1's templates."""

import threading
from functools import cache
from itertools import combinations

import pydantic
import pytest
from support import scripted
from support.scripted import TEMPLATES

from finback import LLM, InputError, SamplingParams
from finback.generation.guide import CLOSING_PHRASE

SENTENCES = [[f" Step {number}", " of", " it", "."] for number in range(6)]
THOUGHT = [token for sentence in SENTENCES for token in sentence]
JSON = ['{"', "n", '": ', "17", "}"]
CALL = ["<tool", "_call>", '\n{"name": "', "f", '", "arguments": ', *JSON, "}\n", "</tool_call>"]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}

CONTROLS = {
    "off": {"think": "off"},
    "hide": {"think": "hide"},
    "budget": {"think_budget": 15},
    "effort": {"reasoning_effort": "minimal"},
    "seconds": {"think_seconds": 1e-9},
    "now": {},
    "loop": {},
    "schema": {"json_schema": SCHEMA},
    "tools": {"tools": [{"name": "f", "parameters": SCHEMA}]},
    "votes": {"votes": 3, "temperature": 0.6},
    "stop": {"stop": "Step"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def opened(template, calls, ponder):
        folder, answer = tmp_path_factory.mktemp("controls"), CALL if calls else JSON
        return LLM(
            scripted.save(folder, THOUGHT, answer, template=TEMPLATES[template], ponder=ponder)
        )

    return opened


def ask(llm, params, now=False):
    """The reply, once it is seen to be the same streamed and not."""

    def start():
        runner, gate = llm.load().runner, threading.Event()
        runner.submit = lambda batch: gate.wait() and type(runner).submit(runner, batch)
        stream = llm.stream("Go", params)
        if now:
            stream.answer_now()
        gate.set()
        return stream

    whole, stream = start().result() if now else llm.chat("Go", params), start()
    deltas, streamed = list(stream), stream.result()
    assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
    assert "".join(delta.text for delta in deltas) == whole.text
    arguments = "".join(delta.call.arguments for delta in deltas if delta.call)
    assert arguments == "".join(call.arguments for call in whole.tool_calls)
    for name in ("token_ids", "finish_reason", "thinking_ended", "vote"):
        assert getattr(streamed, name) == getattr(whole, name)
    assert streamed.usage.reasoning_tokens == whole.usage.reasoning_tokens
    return whole


def expected_thought(chosen):
    """Its tokens, and why it ends."""
    if "now" in chosen or "seconds" in chosen:
        return [], "user" if "now" in chosen else "time"
    if "budget" in chosen:  # 15 tokens, of which the last fifth is near
        return THOUGHT[:12], "budget"
    return (THOUGHT * 5, "loop") if "loop" in chosen else (THOUGHT, "model")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("size", [1, 2])
def test_controls_alone_and_in_pairs(model, template, size):
    for chosen in combinations(CONTROLS, size):
        settings = {
            key: value for name in reversed(chosen) for key, value in CONTROLS[name].items()
        }
        llm = model(template, "tools" in chosen, "loop" in chosen)
        reply = ask(llm, SamplingParams(seed=1, **settings), now="now" in chosen)

        opening = 0 if template == "later" else 2
        thought, why = expected_thought(chosen)
        thinking = opening + len(thought) + bool(thought) + 1  # with a newline, and the tag
        if "off" in chosen:
            thought, why, thinking = [], None, 0
        said = CALL if "tools" in chosen else JSON
        voters, usage = 3 if "votes" in chosen else 1, reply.usage
        assert (chosen, reply.reasoning) == (chosen, "" if "hide" in chosen else "".join(thought))
        assert (chosen, reply.thinking_ended) == (chosen, why)
        assert (chosen, usage.reasoning_tokens) == (chosen, voters * thinking)
        tokens = thinking + bool(thinking) + len(said) + 1
        assert (chosen, usage.completion_tokens) == (chosen, voters * tokens)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        wanted = (
            ("", [("f", '{"n": 17}')], "tool_calls") if said is CALL else ('{"n": 17}', [], "stop")
        )
        assert (chosen, reply.text, calls, reply.finish_reason) == (chosen, *wanted)
        assert voters == 1 or reply.vote.share == 1


@pytest.mark.parametrize("template", ["first", "0528"])
def test_a_distill_that_would_skip_its_thinking_is_made_to_start_it(script, template):
    llm = LLM(script(["Hm."], ["Yes"], template=TEMPLATES[template], skips=True))
    assert llm.generate("<｜Assistant｜>")[0].text == "Yes"
    assert ask(llm, SamplingParams()).reasoning == "Hm."


@pytest.mark.parametrize("runner_name", ["native", "torch"])
def test_a_budget_ends_at_a_sentence_if_one_is_near_and_never_inside_a_character(
    script, runner_name
):
    whale = "🐋".encode()
    thought = [*"abcdefg", " 3.", "14", whale[:2], whale[2:], *"hijklmnop"]
    llm = LLM(script(thought, ["Yes"]), runner=runner_name)
    for budget, reasoning in (
        (9, "abcdefg 3.14"),
        (10, "abcdefg 3.14🐋"),
        (99, "abcdefg 3.14🐋hijklmnop"),
    ):
        reply = ask(llm, SamplingParams(think_budget=budget))
        assert (reply.reasoning.removesuffix(CLOSING_PHRASE), reply.text) == (reasoning, "Yes")
    assert ask(llm, SamplingParams(think_budget=0)).usage.reasoning_tokens == 0


def test_after_a_forced_close_no_second_tag_comes(script):
    llm = LLM(script(THOUGHT, ["Yes"]))
    eager = {llm.tokenizer.marker_ids["</think>"]: 100}
    reply = ask(llm, SamplingParams(think="off", logit_bias=eager, max_tokens=5))
    assert (reply.text, reply.finish_reason) == ("Yes", "stop")
    reply = ask(
        llm, SamplingParams(think_budget=4, logit_bias=dict.fromkeys(eager, 2), temperature=0)
    )
    assert reply.token_ids.count(*eager) == 1


def test_the_thought_is_closed_in_time_to_leave_room_for_an_answer(script):
    llm = LLM(script([f" {n}" for n in range(200)], ["Yes"]), max_model_len=120)
    reply = ask(llm, SamplingParams())
    assert (reply.text, reply.thinking_ended, reply.finish_reason) == ("Yes", "context", "stop")
    cut_short = ask(llm, SamplingParams(max_tokens=100, reserve_answer=False))
    assert (cut_short.text, cut_short.thinking_ended, cut_short.finish_reason) == (
        "",
        None,
        "length",
    )


@pytest.mark.parametrize("settings", [{"ignore_eos": True}, {"close_loops": False}])
def test_the_loop_check_can_be_switched_off_and_leaves_answers_alone(script, settings):
    llm = LLM(script([" wait"], ["Yes"], ponder=True))
    assert ask(llm, SamplingParams(max_tokens=50)).reasoning == " wait" * 5
    uncut = SamplingParams(max_tokens=50, reserve_answer=False, **settings)
    assert ask(llm, uncut).reasoning == " wait" * 50
    assert (
        ask(LLM(script(["Hm"], [" again"], loop=True)), SamplingParams(max_tokens=54)).text
        == " again" * 50
    )


def test_a_pydantic_class_gives_an_instance(script):
    class Number(pydantic.BaseModel):
        n: int

    assert ask(LLM(script(THOUGHT, JSON)), SamplingParams(json_schema=Number)).parsed == Number(
        n=17
    )


@pytest.mark.parametrize(
    ("settings", "text"),
    [({"choice": ["no", 'y"s']}, 'y"s'), ({"regex": r"y\d/[a-c]{2}"}, "y0/aa")],
)
def test_the_answer_is_held_to_its_form_against_the_models_will(script, settings, text):
    reply = ask(LLM(script(THOUGHT, ["y", "es"])), SamplingParams(temperature=0, **settings))
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("".join(THOUGHT), text, "stop")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "whale"}}, "json_schema is not valid"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "not valid"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "not valid"),
        ({"json_schema": {"enum": [str(n) for n in range(99_999)]}}, "larger than 256 KiB"),
        ({"json_schema": {"const": {1, 2}}}, "plain JSON"),
        ({"regex": "(a"}, "regex is not valid"),
        ({"choice": []}, "choice should have"),
        ({"regex": "a", "choice": ["a"]}, "one form"),
        ({"regex": "a", "num_beams": 2}, "Beam search"),
        ({"votes": 2, "temperature": 0}, "temperature above 0"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "f"}], "tool_choice": "g"}, "one of auto, none, required, f"),
        ({"tools": [{"name": "f"}, {"name": "f", "strict": True}]}, "name of its own"),
        ({"tools": [{"type": "web_search"}]}, "not a function"),
        (
            {
                "tools": [
                    {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": 3}}}}
                ]
            },
            "The tool f is not valid",
        ),
    ],
)
def test_bad_controls_are_refused_before_any_work(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        model("later", False, False).stream("Go", SamplingParams(**settings))


def test_votes_share_a_prefill_and_the_commonest_answer_wins(llm):
    params = SamplingParams(votes=9, choice=["a", "b", "c"], temperature=3, seed=4, think="off")
    question = "Which of these is it, after a prompt of more than one page? " * 3
    stream = llm.stream(question, params)
    reply, requests = stream.result(), stream._generation.requests
    assert all(request.cached_tokens >= request.prompt_length - 32 for request in requests[1:])
    said = [
        llm.tokenizer.decode(request.tokens[request.prompt_length : -1]) for request in requests
    ]
    assert reply.vote.counts == {text: said.count(text) for text in said} and len(set(said)) > 1
    assert said.count(reply.text) == max(map(said.count, said)) == round(9 * reply.vote.share)
    assert reply.usage.completion_tokens == sum(request.generated for request in requests)
