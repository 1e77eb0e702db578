"""Default settings give an answer, in the form that was asked for, or say that they did not."""

import json

import pydantic
import pytest
from support import chat_formats, scripted
from support.shell import finback

from finback import LLM, InputError, SamplingParams
from finback.chat.rewriting import normalized, with_only_listed_keys

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "description": "The count"}}}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


@pytest.fixture(scope="module")
def ponderer(tmp_path_factory, shared_home):
    folder = tmp_path_factory.mktemp("ponderer")
    return LLM(scripted.save(folder, ["So", " on"], ["Yes", "."], ponder=True))


def ask(llm, **options):
    return llm.chat("Go", SamplingParams(**{"close_loops": False, "temperature": 0} | options))


@pytest.mark.parametrize("max_tokens", [12, 64, 256, 1024, 5000])
def test_a_thought_leaves_room_for_the_answer(ponderer, max_tokens):
    reply = ask(ponderer, max_tokens=max_tokens, reasoning_effort="high")
    assert (reply.text, reply.thinking_ended, reply.finish_reason) == ("Yes.", "max_tokens", "stop")
    assert reply.usage.reasoning_tokens >= max(max_tokens // 4, max_tokens - 1024)


def test_a_budget_wins_and_a_switch_gives_the_plain_cut(ponderer):
    budgeted = ask(ponderer, max_tokens=100, think_budget=90)
    assert budgeted.thinking_ended == "budget" and budgeted.usage.reasoning_tokens > 90
    assert ask(ponderer, max_tokens=100, think_budget=4000).text == "Yes."
    cut = ask(ponderer, max_tokens=100, reserve_answer=False)
    assert (cut.text, cut.thinking_ended, cut.finish_reason) == ("", None, "length")


def test_a_thought_may_quote_its_own_closing_tag(script):
    llm = LLM(script(["The", " </", "think", ">", " tag", " ends it."], ["It", " ends", " it."]))
    reply = ask(llm)
    assert (reply.reasoning, reply.text) == ("The </think> tag ends it.", "It ends it.")
    chat = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "A `</think>` ends."},
    ]
    prompt = llm.prompter.prompt([*chat, chat[0]])
    assert "A `</think>` ends." in llm.tokenizer.decode(prompt.tokens)


def test_a_model_that_thinks_unasked_can_still_be_stopped_or_given_a_form(tmp_path):
    scripts = "t¦\n<think>Hm¦ so</think>", '</think>\n¦\n¦{"n":¦ 1¦}<|im_end|>'
    folder = chat_formats.save(tmp_path / "model", "Qwen3-MoE Instruct", *scripts)
    llm = LLM(folder, precision="fp32")
    reply = ask(llm, json_schema=NUMBER, max_tokens=99)
    assert (reply.reasoning, reply.parsed) == ("Hm so", {"n": 1})
    assert ask(llm, think="off", max_tokens=30).reasoning == ""


class Count(pydantic.BaseModel):
    n: int = pydantic.Field(description="The count")


@pytest.mark.parametrize(
    ("form", "shown"),
    [
        ({"json_schema": NUMBER}, '"description": "The count"'),
        ({"json_schema": Count}, '"description": "The count"'),
        ({"json_schema": {"name": "x", "description": "Why", "schema": NUMBER}}, "Why"),
        ({"json_schema": {"type": "json_object"}}, "a JSON object"),
        ({"choice": ["spam", "ham"]}, '["spam", "ham"]'),
        ({"regex": "[0-9]+"}, "[0-9]+"),
    ],
)
def test_the_model_is_shown_the_form_after_all_that_is_cached(llm, form, shown):
    chat = [
        {"role": role, "content": f"{role} text"}
        for role in ("system", "user", "assistant", "user")
    ]
    plain, told, hidden = (
        llm.tokenizer.decode(llm.prompter.prompt(chat, SamplingParams(**options)).tokens)
        for options in ({}, form, form | {"show_schema": False})
    )
    assert hidden == plain and shown in told
    assert told.startswith(plain[: plain.rindex("user text")] + "user text")


@pytest.mark.parametrize("schema", [NUMBER, Count, {"allOf": [NUMBER, {"required": ["n"]}]}])
def test_only_listed_keys_are_written(script, schema):
    llm = LLM(script(["Hm"], ['{"n": 1', ', "extra": 2', "}"]))
    assert ask(llm, json_schema=schema, logit_bias=closing(llm)).text == '{"n": 1}'
    assert ask(llm, json_schema=NUMBER | {"additionalProperties": True}).parsed == {
        "n": 1,
        "extra": 2,
    }


def closing(llm):
    return {llm.tokenizer.encode("}")[0]: 1}


def test_objects_are_closed_at_every_depth_but_not_in_part():
    base, more = {"properties": {"a": {}}}, {"properties": {"b": NUMBER}, "required": ["b", "c"]}
    schema = {"allOf": [{"$ref": "#/$defs/base"}, more], "$defs": {"base": base}}
    closed = with_only_listed_keys(schema)
    assert (list(closed["properties"]), closed["additionalProperties"]) == (["b", "a", "c"], False)
    assert closed["$defs"]["base"] == base and "additionalProperties" not in closed["allOf"][1]
    assert closed["allOf"][1]["properties"]["b"]["additionalProperties"] is False
    for free in ({"type": "object"}, {"properties": {}}, base | {"patternProperties": {"x": {}}}):
        assert with_only_listed_keys(free) == free


def test_bounds_that_are_typed_as_strings_or_in_an_old_draft_hold(script):
    llm = LLM(script(["Hm"], ["9"]))
    for schema in (
        {"type": "integer", "minimum": "1", "maximum": "5"},
        {"type": "integer", "minimum": 1, "maximum": 6, "exclusiveMaximum": True},
    ):
        assert 1 <= ask(llm, json_schema=schema).parsed <= 5
    assert normalized({"maxItems": " 3 ", "minLength": "two"}) == {
        "maxItems": 3,
        "minLength": "two",
    }
    with pytest.raises(InputError, match="'five' as a maximum"):
        ask(llm, json_schema={"type": "integer", "maximum": "five"})


def test_an_answer_that_breaks_a_rule_or_is_cut_off_is_an_error_everywhere(script, tmp_path):
    llm = LLM(folder := script(["Hm"], ["[1", ", 1", "]"]))
    broken, cut = ask(llm, json_schema=UNIQUE), ask(llm, json_schema=UNIQUE, max_tokens=5)
    assert (broken.text, broken.parsed, cut.parsed) == ("[1, 1]", None, None)
    assert "non-unique" in broken.error and "cut off" in cut.error
    assert ask(llm, json_schema={"type": "array"}).error is None

    (schema := tmp_path / "schema.json").write_text(json.dumps(UNIQUE), encoding="utf-8")
    (prompts := tmp_path / "prompts.txt").write_text("Go\n", encoding="utf-8")
    command, results = ("run", folder, "--json-schema", schema), tmp_path / "results.jsonl"
    assert "non-unique" in finback(*command, "Go", status=1).stderr
    finback(*command, "--prompts", prompts, "--results", results, status=2)
    assert "non-unique" in json.loads(results.read_bytes())["error"]


def test_so_is_such_a_call(script):
    call = ['<tool_call>\n{"name": "f", "arguments": {"a": [1', ", 1", "]}}\n</tool_call>"]
    llm = LLM(script(["Hm"], call))

    def called(schema, **options):
        return ask(
            llm, tools=[{"name": "f", "parameters": {"properties": {"a": schema}}}], **options
        )

    good = called({"type": "array"})
    assert (good.tool_calls[0].arguments, good.error) == ('{"a": [1, 1]}', None)
    assert "non-unique" in called(UNIQUE).error
    assert "cut off" in called(UNIQUE, max_tokens=len(good.token_ids) - 3, think_budget=4).error


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer", "not": 5}, "7"),
        ({"type": "number", "multipleOf": 0.1}, "0.3"),
        ({"type": "string", "pattern": r"^\p{L}$"}, '"é"'),
    ],
)
def test_a_good_answer_is_not_taken_for_a_bad_one(script, schema, text):
    reply = ask(LLM(script(["Hm"], [text])), json_schema=schema)
    assert (reply.parsed, reply.error) == (json.loads(text), None)
