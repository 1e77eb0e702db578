"""/v1/chat/completions, through the official client."""

import openai
import pytest
from support import scripted
from support.server import serve

THOUGHT, ANSWER = (
    ["Let me", " see: STOP", "."],
    ["It", " is ", b"\xe2\x82", b"\xac", "5", " STOP no"],
)
QUESTION = [{"role": "user", "content": "What does my secret cost?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = scripted.save(tmp_path_factory.mktemp("script"), THOUGHT, ANSWER)
    with serve(folder, "--served-model-name", "r1,deepseek-reasoner") as running:
        yield running


@pytest.fixture
def ask(server):
    """A reply, once it has been shown to be the same streamed and not."""

    def both_ways(messages=QUESTION, **fields):
        create = server.openai().chat.completions.create
        given = {"model": "r1", "messages": messages, "extra_body": fields}
        whole = create(**given)
        *chunks, last = create(**given, stream=True, stream_options={"include_usage": True})
        assert {chunk.id for chunk in chunks} == {last.id} != {whole.id}
        assert last.choices == []
        assert last.usage.completion_tokens_details == whole.usage.completion_tokens_details
        assert last.usage.total_tokens == whole.usage.total_tokens
        for choice in whole.choices:
            own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
            deltas = [c.delta.model_dump() for c in own]
            assert deltas[0]["role"] == "assistant"
            assert not any(d.get("content") and d.get("reasoning") for d in deltas)
            for key in ("content", "reasoning", "reasoning_content"):
                joined = "".join(d.get(key) or "" for d in deltas)
                assert joined == (getattr(choice.message, key) or "")
            *earlier, final = [c.finish_reason for c in own]
            assert (any(earlier), final) == (False, choice.finish_reason)
            scores = [entry for c in own if c.logprobs for entry in c.logprobs.content]
            assert scores == (choice.logprobs.content if choice.logprobs else [])
        return whole

    return both_ways


def said(reply):
    choice = reply.choices[0]
    assert choice.message.reasoning == choice.message.reasoning_content
    return choice.message.reasoning, choice.message.content, choice.finish_reason


def test_reasoning_comes_under_both_names_and_is_counted(ask):
    reply = ask()
    assert said(reply) == ("Let me see: STOP.", "It is €5 STOP no", "stop")
    assert reply.usage.completion_tokens == 13
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    assert (reply.object, reply.model) == ("chat.completion", "r1")


def test_a_second_request_counts_its_cached_tokens(ask):
    ask()
    usage = ask().usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert usage.prompt_cache_hit_tokens + usage.prompt_cache_miss_tokens == usage.prompt_tokens


def test_hidden_reasoning_is_counted_and_leaks_through_no_field(ask):
    reply = ask(include_reasoning=False, logprobs=True)
    assert said(reply) == (None, "It is €5 STOP no", "stop")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    assert "Let me" not in reply.model_dump_json()


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"think": False, "max_tokens": -1},
        {"think": "off", "include_reasoning": False},
    ],
)
def test_thinking_can_be_switched_off(ask, fields):
    reply = ask(**fields)
    assert said(reply) == (None, "It is €5 STOP no", "stop")
    assert reply.usage.completion_tokens == 7


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_limit_bounds_the_output(ask, name):
    assert said(ask(**{name: 2})) == ("Let me see: STOP", "", "length")


def test_a_stop_string_cuts_the_answer_only(ask):
    assert said(ask(stop=" STOP")) == ("Let me see: STOP.", "It is €5", "stop")
    assert said(ask(stop="")) == said(ask(stop=["", "absent"])) == said(ask())


def test_logprobs_list_each_token_with_its_rivals(ask):
    entries = ask(logprobs=True, top_logprobs=2, think="off").choices[0].logprobs.content
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    assert [entry.token for entry in entries[:2]] == ["It", " is "]


def test_several_choices_count_their_prompt_once(ask):
    one, three = ask().usage, ask(n=3)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert three.usage.prompt_tokens == one.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.completion_tokens


def test_what_clients_really_send_is_accepted(ask):
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi", "name": "me"},
        {"role": "assistant", "content": "Hello", "reasoning_content": "Hm.", "tool_calls": None},
        *QUESTION,
    ]
    nulls = dict.fromkeys(["temperature", "stop", "tools", "n", "logit_bias", "response_format"])
    harmless = {"user": "u", "tool_choice": "auto", "best_of": 1, "brand_new_field": [1]}
    assert said(ask(history, **nulls, **harmless))[1] == "It is €5 STOP no"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"logprobs": True, "top_logprobs": 65}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"best_of": 2}, "best_of"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"n_predict": "five"}, "max_tokens"),
        ({"enable_thinking": "no"}, "think"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_fields_get_a_400_that_names_them(server, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai().chat.completions.create(
            model="r1", messages=QUESTION, stream=stream, extra_body=fields
        )
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


def test_models_are_listed_and_others_are_not_found(server):
    client = server.openai()
    assert [model.id for model in client.models.list()] == ["r1", "deepseek-reasoner"]
    assert client.models.retrieve("r1").max_model_len > 1000
    with pytest.raises(openai.NotFoundError, match="Ask for r1") as raised:
        client.chat.completions.create(model="gpt", messages=QUESTION)
    assert raised.value.code == "model_not_found"
    body = {"model": "deepseek-reasoner", "messages": QUESTION}
    assert server.call("/chat/completions", body).json["model"] == "deepseek-reasoner"


def test_a_stream_is_events_that_end_with_done(server):
    response = server.call("/v1/chat/completions", {"messages": QUESTION, "stream": True})
    assert response.getheader("content-type").startswith("text/event-stream")
    lines = [line for line in response.text.splitlines() if line]
    assert all(line.startswith("data: {") for line in lines[:-1])
    assert lines[-1] == "data: [DONE]"
    assert '"usage"' not in response.text


def test_each_request_logs_one_line_with_its_id_and_no_text(server):
    for name, fields in (("good", {}), ("bad", {"messages": ["my secret"]})):
        body = {"messages": QUESTION} | fields
        response = server.call("/v1/chat/completions", body, {"X-Request-Id": f"trace-{name}"})
        assert response.getheader("x-request-id") == f"trace-{name}"
    server.wait_for(r"trace-good POST /v1/chat/completions 200 .* generated=13 finish=stop\n")
    server.wait_for(r"trace-bad POST /v1/chat/completions 400 ")
    assert server.log.count("trace-") == 2
    assert "secret" not in server.log
    assert "Let me" not in server.log


def test_metrics_count_what_was_served(server, ask):
    names = ["generation_tokens_total", "prompt_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    before = [server.metric(name) for name in names]
    prompt = ask().usage.prompt_tokens
    added = [server.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert added == [26, 2 * prompt, 2, 2, 24]
