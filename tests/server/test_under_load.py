"""Queues, clients that leave or lag, a dying engine, and shutting down."""

import json
import signal
from contextlib import ExitStack
from http.client import HTTPResponse

import openai
import pytest
from support.rig import in_process
from support.server import serve, until

from finback.server import limits

ROUTE = "/v1/completions"


@pytest.fixture
def endless(script):
    return script(["Hm."], ["one ", "two " * 100], loop=True)


def response_on(wire):
    response = HTTPResponse(wire)
    response.begin()
    return response


def events(response):
    lines = [line for line in response.read().decode().splitlines() if line]
    assert lines[-1] == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]


def test_until_the_model_has_loaded_the_answer_is_503(endless):
    with in_process(endless) as rig:
        for response in (
            rig.call("/health"),
            rig.call("/v1/models"),
            rig.call(ROUTE, {"prompt": "x"}),
        ):
            assert (response.status, response.json["error"]["code"]) == (503, "loading")
        rig.load()
        assert rig.call("/health").json == {"status": "ok"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["decoding", "in prefill", "waiting"])
def test_a_client_that_leaves_frees_its_work_within_a_step(endless, stage, stream):
    with in_process(endless, max_num_seqs=1, max_num_batched_tokens=8) as rig, ExitStack() as open_:
        rig.load()
        rig.allowed, ahead = 3, int(stage == "waiting")
        if ahead:
            open_.enter_context(rig.begin(ROUTE, {"prompt": "x", "max_tokens": 9}))
            until(lambda: rig.steps == 3)
        prompt = "x" * (500 if stage == "in prefill" else 1)
        with rig.begin(ROUTE, {"prompt": prompt, "stream": stream}):
            until(lambda: rig.steps == 3 and (not ahead or rig.engine._arrivals))
        until(lambda: rig.metric("request_success_total") == 1)
        rig.allowed = float("inf")
        until(lambda: not rig.scheduler.busy and rig.scheduler.pages.held == 0)
        assert rig.steps <= (9 if ahead else 4)


def test_a_full_queue_answers_429_while_streams_are_kept_alive(endless, monkeypatch):
    monkeypatch.setattr("finback.server.response._KEEP_ALIVE_SECONDS", 0.01)
    body = {"prompt": "x", "max_tokens": 2, "stream": True}
    with in_process(endless, max_queue=2, max_num_seqs=1) as rig:
        rig.load()
        rig.allowed = 0
        waiting = [response_on(rig.begin(ROUTE, body)) for _ in range(3)]
        assert [response.read(2) for response in waiting] == [b"\n\n"] * 3
        refused = rig.call(ROUTE, body)
        assert (refused.status, refused.getheader("retry-after")) == (429, "1")
        assert rig.call("/health").status == 200
        rig.allowed = float("inf")
        assert [len(events(response)) for response in waiting] == [2] * 3
        assert rig.call(ROUTE, body).status == 200


def test_a_slow_reader_is_parked_and_later_gets_all_its_text(endless):
    body = {"prompt": "x", "max_tokens": 8000}
    with in_process(endless, max_num_seqs=1) as rig:
        rig.load()
        slow = response_on(rig.begin(ROUTE, body | {"stream": True, "logprobs": 64}))
        until(lambda: rig.scheduler.parked and not rig.scheduler.busy)
        assert rig.scheduler.pages.held == 0
        assert rig.call(ROUTE, body | {"max_tokens": 1}).status == 200
        text = "".join(event["choices"][0]["text"] for event in events(slow))
        assert text == ("one " + "two " * 100) * 4000


def test_a_reader_that_never_reads_on_is_dropped(endless, monkeypatch):
    monkeypatch.setattr("finback.server.response._KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    with in_process(endless) as rig:
        rig.load()
        with rig.begin(ROUTE, {"prompt": "x", "stream": True, "logprobs": 64}):
            until(lambda: rig.metric("request_success_total") == 1)
            until(lambda: not (rig.scheduler.parked or rig.scheduler.busy))


def test_when_the_engine_dies_requests_fail_at_once(endless):
    with in_process(endless) as rig:
        rig.load()
        rig.allowed = 2
        stream = rig.openai().completions.create(model="", prompt="x", stream=True)
        until(lambda: rig.steps == 2)
        plain = rig.begin(ROUTE, {"prompt": "x"})
        until(lambda: rig.engine._arrivals)
        rig.fault = MemoryError()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert response_on(plain).status == 500
        assert rig.call("/health").status == rig.call(ROUTE, {"prompt": "x"}).status == 503


def test_sigterm_lets_replies_end_and_takes_no_more(endless):
    body = {"prompt": "x", "max_tokens": 8000, "logprobs": 64, "stream": True}
    with serve(endless) as server:
        stream = response_on(server.begin(ROUTE, body))  # too long to end while it is not read
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("Waiting for 1 requests")
        until(lambda: refuses(server))
        assert events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


def test_a_second_signal_stops_at_once(endless):
    with serve(endless) as server, server.begin(ROUTE, {"prompt": "x"}):
        until(lambda: server.metric("num_requests_running"))
        server.process.send_signal(signal.SIGINT)
        server.wait_for("Waiting for")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        server.reader.join()
        assert "Traceback" not in server.log


def refuses(server):
    try:
        server.call("/health")
    except ConnectionError:
        return True
    return False
