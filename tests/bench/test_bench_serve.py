"""`finback bench serve`, against the real server and one that misbehaves."""

import json
import re
import socket
import sys
import threading

import pytest
from support.server import serve

DONE = b"data: [DONE]\n\n"

# What tools that read benchmark_serving's files look for.
KEYS = """date backend model_id tokenizer_id best_of num_prompts request_rate burstiness
max_concurrency duration completed total_input_tokens total_output_tokens request_throughput
request_goodput: output_throughput total_token_throughput concurrency accept_length
acceptance_rate mean_ttft_ms median_tpot_ms std_itl_ms p99_e2el_ms"""


def text(piece, finish_reason=None):
    return {"choices": [{"text": piece, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


GOOD = [text(""), text("a"), text("b", "length"), usage(7), DONE]


@pytest.fixture
def bench(cli, mock, tiny_model):
    mock.routes["/v1/completions"] = lambda _: GOOD
    flags = ["--base-url", mock.url, "--tokenizer", tiny_model("qwen2"), "--num-prompts", 2]
    flags += ["--random-input-len", 12, "--random-output-len", 7]
    return lambda *more, status=0: cli("bench", "serve", *flags, *more, status=status)


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model("qwen2"), "--served-model-name", "tiny") as running:
        yield running


@pytest.mark.parametrize("backend", ["vllm", "openai-chat"])
def test_the_usual_command_line_against_the_real_server(cli, server, tiny_model, tmp_path, backend):
    flags = f"""--served-model-name=tiny --backend={backend} --base-url={server.url}
        --dataset-name=random --random-input-len=40 --random-output-len 9 --random_range_ratio 1
        --num-prompts=6 --max-concurrency=3 --request-rate=inf --ignore-eos --save-result
        --percentile-metrics=ttft,tpot,itl,e2el --goodput ttft:600000 e2el:600000 --save-detailed
        --metadata tp=8 note=a=b --trust-remote-code"""
    places = ["--model", tiny_model("qwen2"), "--result-dir", tmp_path / "out"]
    done = cli("bench", "serve", *flags.split(), *places)

    [file] = (tmp_path / "out").iterdir()
    assert re.fullmatch(rf"{backend}-infqps-concurrency3-qwen2-\d{{8}}-\d{{6}}\.json", file.name)
    result = json.loads(file.read_bytes())
    assert set(KEYS.split()) <= result.keys()
    wanted = {"format_version": 1, "completed": 6, "failed": 0, "output_lens": [9] * 6}
    wanted |= {"total_output_tokens": 54, "request_rate": "inf", "tp": "8", "note": "a=b"}
    assert {key: result[key] for key in wanted} == wanted
    assert result["request_goodput:"] == result["request_throughput"]
    assert re.search(r"Output tokens +54\b", done.out)
    assert "--trust-remote-code is not needed" in done.err


def test_a_url_is_enough_for_a_server_that_lends_its_tokenizer(cli, server):
    flags = ["--num-prompts", 3, "--random-input-len", 20, "--random-output-len", 4, "--json"]
    result = cli("bench", "serve", "--base-url", f"{server.url}/v1/", "--ignore-eos", *flags).json()
    assert (result["model_id"], result["tokenizer_id"]) == ("tiny", server.url)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (60, 12)


def test_a_prompt_past_the_context_ends_the_run_with_the_servers_words(cli, server):
    flags = ["--base-url", server.url, "--num-prompts", 1, "--random-input-len", 2000]
    assert re.search(r"HTTP 400: .*1024", cli("bench", "serve", *flags, status=2).err)


def test_openais_key_goes_to_no_other_server(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert bench("--json").json()["completed"] == 2
    assert not any("Authorization" in request.headers for request in mock.requests)


def test_a_key_that_is_given_is_sent(bench, mock):
    bench("--api-key", "secret")
    assert {request.headers["Authorization"] for request in mock.requests} == {"Bearer secret"}


def test_what_is_sent(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert bench("--ignore-eos", "--num-warmups", 2, "--json").json()["completed"] == 2
    bodies = mock.bodies()
    prompts = [body.pop("prompt") for body in bodies]
    assert sorted(map(prompts.count, prompts)) == [1, 3, 3, 3]
    wanted = {"model": "mock", "temperature": 0, "max_tokens": 7, "ignore_eos": True}
    assert bodies == 4 * [wanted | {"stream": True, "stream_options": {"include_usage": True}}]
    assert {request.headers["Authorization"] for request in mock.requests} == {"Bearer secret"}


def test_several_concurrencies_give_one_table_one_plot_and_a_file_each(bench, mock, tmp_path):
    outputs = ["--plot", tmp_path / "load.svg", "--result-filename", tmp_path / "r.json"]
    done = bench("--max-concurrency", 1, "2,4", "named", "--num-warmups", 0, *outputs)
    assert re.search(r"Max concurrency +1 +2 +4\b", done.out)
    assert re.search(r"Output tokens +14 +14 +14\b", done.out)
    files = ["load.svg", *(f"r-concurrency{n}.json" for n in (1, 2, 4))]
    assert sorted(file.name for file in tmp_path.iterdir()) == files
    assert {body["model"] for body in mock.bodies()} == {"named"}
    assert len({body["prompt"] for body in mock.bodies()}) == 6  # no run meets another's cache


def test_just_so_many_requests_run_at_once(bench, mock):
    together, inside, most = threading.Barrier(3, timeout=30), [], []

    def reply(_):
        inside.append(1)
        most.append(len(inside))
        together.wait()
        inside.pop()
        return GOOD

    mock.routes["/v1/completions"] = reply
    flags = ["--num-prompts", 12, "--max-concurrency", 3, "--num-warmups", 0, "--save-detailed"]
    result = bench(*flags, "--json").json()
    assert (result["completed"], max(most)) == (12, 3)
    assert result["concurrency"] <= 3  # so the wait for a slot is in no request's time


@pytest.mark.parametrize(
    ("events", "tokens", "gaps"),
    [
        (GOOD, 7, 2),
        ([b": ping\n\n", b"event: x\nid: 1\n", text("a"), text("b"), usage(2), DONE], 2, 1),
        ([text("a"), text("b", "length") | {"usage": {"completion_tokens": 5}}], 5, 1),
        ([b'data:{"choices":[{"text":"ab"}],"usage":null}\r\n\r\ndata:[DONE]\r\n\r\n'], 2, 0),
        ([text("a" * 300_000), text("", "stop"), usage(1), DONE], 1, 1),
    ],
    ids=["usual", "comments", "usage beside a choice", "no usage", "long line"],
)
def test_streams_as_other_servers_spell_them(bench, mock, events, tokens, gaps):
    mock.routes["/v1/completions"] = lambda _: events
    result = bench("--save-detailed", "--json").json()
    assert result["output_lens"] == [tokens] * 2
    assert [len(each) for each in result["itls"]] == [gaps] * 2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((429, {"error": {"message": "Full"}}, {}), "HTTP 429: Full."),
        ((502, b"<h1>Bad\n\x1b[2Jgateway</h1>", {}), "HTTP 502: <h1>Bad [2Jgateway</h1>."),
        ([text("a"), {"error": {"message": "Died"}}, DONE], "reported an error: Died."),
        ([text("a")], "broke off"),
        ((200, [text("a")], {"Content-Length": "9999"}), "The connection failed"),
        ([text("a"), b"data: {oops\n\n"], "not a JSON object"),
        ([{"choices": ["a"]}, DONE], "OpenAI's shape"),
        ([text("a"), usage(None), DONE], "OpenAI's shape"),
        ([usage(3), DONE], "not a stream of choices"),
        (text("whole", "stop"), "not a stream of choices"),
    ],
)
def test_a_failure_is_counted_and_shown(bench, mock, reply, cause):
    replies = iter([GOOD, reply, GOOD])
    mock.routes["/v1/completions"] = lambda _: next(replies)
    done = bench("--json", status=1)
    result = done.json()
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 1, 7)
    assert "1 of 2 requests failed" in done.err
    assert cause in done.err


def test_a_server_that_hangs_times_out(bench, mock):
    released = threading.Event()
    mock.routes["/v1/completions"] = lambda _: released.wait(60) and GOOD
    done = bench("--timeout", 0.05, "--num-warmups", 0, status=1)
    released.set()
    assert "2 x No whole reply came within 0.05 s" in done.err
    assert re.search(r"Failed +2\b", done.out)


def test_a_run_that_ended_outlives_a_later_failure(bench, mock):
    replies = iter([GOOD] * 3)
    mock.routes["/v1/completions"] = lambda _: next(replies, (503, b"", {}))
    done = bench("--max-concurrency", "1,2", "--json", status=1)
    assert [run["max_concurrency"] for run in done.json()["runs"]] == [1]
    assert "HTTP 503" in done.err


def test_the_profiler_runs_around_the_timed_requests(bench, mock):
    mock.routes["/start_profile"] = lambda _: {}
    assert "/stop_profile failed" in bench("--profile").err
    paths = [request.path for request in mock.requests if request.body is not None]
    assert paths == [paths[0], "/start_profile", paths[0], paths[0], "/stop_profile"]


def test_no_server_no_key_and_no_tokenizer_each_name_the_next_step(bench, cli, mock):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = cli("bench", "serve", "--port", deaf.getsockname()[1], status=1)
    assert "Check that the server is running" in done.err
    assert "Give --tokenizer" in cli("bench", "serve", "--base-url", mock.url, status=2).err
    mock.routes["/v1/completions"] = lambda _: (401, b"", {})
    assert "Give --api-key" in bench(status=2).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-concurrency 0", "above 0"),
        ("--max-concurrency 2,x", "above 0"),
        ("--percentile-metrics ttft,latency", "not latency"),
        ("--metric-percentiles 101", "from 0 to 100"),
        ("--goodput itl:5", "not itl:5"),
        ("--goodput ttft:soon", "not soon"),
        ("--metadata alone", "KEY=VALUE"),
        ("--request-rate 0", "greater than 0"),
        ("--random-range-ratio 1.5", "less than or equal to 1"),
        ("--dataset-name sharegpt", "random"),
        ("--plot load.txt", ".png"),
        ("--base-url ftp://127.0.0.1", "not a server's URL"),
        (f"--result-dir {__file__}/out", "cannot be made"),
    ],
)
def test_a_slip_is_refused_before_any_request(bench, mock, flags, words):
    assert words in bench(*flags.split(" ", 1), status=2).err
    assert not mock.requests


def test_a_missing_matplotlib_is_named_before_the_run(bench, mock, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in bench("--plot", tmp_path / "a.png", status=1).err
    assert not mock.requests
