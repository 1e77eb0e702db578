"""A server with few pages, under requests of every kind at once."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import tiny
from support.server import serve, until

_WORDS = ["whale", "221", " €", "\n", " the", " prime", "日本", " <think>"]
_SHARED = "A long and common beginning, so that requests find each other's pages. "


def make_request(rng):
    text = _SHARED * rng.randint(0, 2) + "".join(rng.choices(_WORDS, k=rng.randint(1, 25)))
    body = {"seed": rng.randrange(1 << 30), "max_tokens": rng.randint(1, 60)}
    extras = {"temperature": 0, "top_k": 20, "n": 2, "stop": ["e", " t"], "ignore_eos": True}
    extras |= {"repetition_penalty": 1.3, "stream": True, "logprobs": 1}
    body |= {key: value for key, value in extras.items() if rng.random() < 0.35}
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    prompt = rng.choice([text, [text, "Hi"], tiny.tokens(rng.randint(1, 200), rng.randrange(5))])
    return "/v1/completions", body | {"prompt": prompt, "echo": rng.random() < 0.2}


def spoil(rng, body):
    if rng.random() < 0.5:
        data = json.dumps(body).encode()
        return data[: rng.randrange(len(data))]
    key = rng.choice(["max_tokens", "temperature", "stop", "n", "logit_bias", "stream", "seed"])
    return body | {key: rng.choice([[[]], {"a": None}, [1.5]])}


def choices(response):
    """What each choice said, in order, be it streamed or not."""
    assert response.status == 200, response.text
    if response.json:
        return response.json["choices"]
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n") if line)
    assert done == "[DONE]"
    said = {}
    for choice in (json.loads(event)["choices"][0] for event in events):
        index = choice.pop("index")
        said[index] = joined(said.get(index), choice)
    return said


def joined(earlier, later):
    """Concatenates two chunks field by field. A chunk holds one step, whose size varies."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return {key: joined(earlier.get(key), later.get(key)) for key in earlier | later}
    return earlier + later


def attempt(server, seed):
    """The request and its reply, if it was a fair one."""
    rng = random.Random(seed)
    (route, body), fate = make_request(rng), rng.random()
    if fate < 0.15:
        assert server.call(route, spoil(rng, body)).status == 400
    elif fate < 0.35:
        with server.begin(route, body) as wire:
            if body.get("stream") and rng.random() < 0.7:
                assert wire.recv(rng.randint(12, 3000)).startswith(b"HTTP/1.1 200")
    else:
        return route, body, choices(server.call(route, body))
    return None


@pytest.mark.parametrize("count", [240, pytest.param(2000, marks=pytest.mark.slow)])
def test_soak(tiny_model, count):
    flags = ["--kv-cache-memory", "400kB", "--max-num-batched-tokens", 64, "--threads", 1]
    with serve(tiny_model("qwen2"), *flags) as server, ThreadPoolExecutor(64) as pool:
        fair, memory = [], []
        for quarter in range(4):
            seeds = range(quarter * count // 4, (quarter + 1) * count // 4)
            fair += filter(None, pool.map(attempt, [server] * count, seeds))
            until(lambda: not server.metric("num_requests_running"))
            memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        until(lambda: server.log.count(" POST ") == count)
        until(
            lambda: (
                not (server.metric("kv_cache_usage_perc") or server.metric("num_requests_waiting"))
            )
        )
        preemptions = server.metric("num_preemptions_total")
        print(f"{len(fair)} fair requests, {preemptions:.0f} preemptions, MiB by quarter {memory}")
        assert preemptions > 0
        assert " 500 " not in server.log
        assert memory[-1] - memory[1] < 8
        for route, body, said in fair:
            assert choices(server.call(route, body)) == said


@pytest.mark.slow
def test_schemathesis_finds_no_fault(tiny_model, tmp_path):
    checks = ["not_a_server_error", "status_code_conformance", "content_type_conformance"]
    checks += ["response_schema_conformance", "unsupported_method"]
    with serve(tiny_model("qwen2"), "--max-model-len", 64, "--threads", 1) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", ",".join(checks), "--seed", "1", "--max-examples", "25"]
        command += ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        for route in ("/v1/chat/completions", "/v1/completions", "/tokenize"):
            assert f"POST {route} 200" in server.log
