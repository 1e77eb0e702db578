"""Several models while clients leave, files change and loads fail."""

import json
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import gguf_files, protocols, scripted, tiny
from support.hub import Hub
from support.server import serve, until
from support.shell import COMMAND, finback

from finback import LLM, FinbackError, SamplingParams

CACHE = 4 << 20
ENDLESS = {"prompt": "x", "stream": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """For each letter, a folder and a GGUF file of a model that says that letter for ever."""
    root = tmp_path_factory.mktemp("versions")
    for letter in "abcd":
        (root / letter).mkdir()
        scripted.save(root / letter, ["Hm"], [letter * 9], loop=True)
        gguf_files.write(root / letter, root / f"{letter}.gguf", gguf_files.Type.F32)
    return root


@pytest.fixture
def root(versions, tmp_path):
    return shutil.copytree(versions, tmp_path / "models")


@contextmanager
def room_for_one(root, names="abc", *flags, env=None):
    budget = LLM(root / names[0], lazy=True, kv_cache_memory=CACHE).plan.held_memory * 3 // 2
    limits = ["--max-memory", budget, "--kv-cache-memory", CACHE]
    with serve(list(names), *limits, *flags, cwd=root, env=env) as server:
        yield server


@contextmanager
def blocked(server, model):
    """Keeps a model busy, with a client that does not read its stream."""
    with server.begin("/v1/completions", {"model": model, "n": 8, "logprobs": 20, **ENDLESS}):
        until(lambda: server.metric("num_requests_parked") > 0)
        yield


def loaded(server):
    return [model["name"] for model in server.call("/api/ps").json["models"]]


def ask(server, model, protocol="chat", **more):
    return protocols.ask(server, protocol, model, "x", [("user", "Hi", "")], limit=12, **more).text[
        :1
    ]


def read_until(wire, pattern):
    received = b""
    while not re.search(pattern, received):
        received += (piece := wire.recv(65536))
        assert piece, received
    return received.decode()


def test_a_request_that_leaves_calls_off_the_eviction(root):
    with room_for_one(root) as server, blocked(server, "a"):
        with server.begin("/v1/completions", {"model": "b", **ENDLESS}) as wire:
            read_until(wire, b"200 OK")  # by when it has waited for room
        assert ask(server, "a") == "a" and loaded(server) == ["a"]
        assert server.log.count("Loaded") == 1


@pytest.mark.parametrize(
    ("protocol", "alive", "last"),
    [
        ("chat", rb"\r\n1\r\n\n\r\n", b"DONE"),
        ("messages", b"event: ping", b"message_stop"),
        ("responses", b"response.in_progress", b"response.incomplete"),
        ("ollama", b'"done":false', b'"done":true'),
    ],
)
def test_a_stream_is_kept_alive_while_it_waits_for_its_model(root, protocol, alive, last):
    body = protocols.body(protocol, "b", "x", [("user", "Hi", "")], limit=12, stream=True)
    with room_for_one(root) as server:
        with blocked(server, "a"):
            wire = server.begin(protocols.PATHS[protocol], body)
            waiting = read_until(wire, alive)
        with wire:
            whole = waiting + read_until(wire, last)
    assert "b" * 9 in whole and whole.count("event: response.created") == (protocol == "responses")


def test_a_model_that_fails_to_load_costs_no_other_its_place(root):
    with room_for_one(root) as server:
        server.ollama().generate("a", keep_alive=-1)
        (root / "b/model.safetensors").write_bytes(b"cut short")
        tiny.edit_weights(root / "c", lambda t: t["lm_head.weight"].fill(np.nan))
        for name in "bcc":  # the first is found before any eviction, and the second only after
            assert server.call("/v1/completions", {"model": name, "prompt": "x"}).status == 500
            until(lambda: loaded(server) == ["a"])
        assert server.log.count("Unloaded a") == 1
        assert ask(server, "a") == "a"  # which says nothing of keep_alive
        assert server.ollama().ps().models[0].expires_at.year > 2100


@pytest.mark.parametrize("names", [["a.gguf"], ["a.gguf", "c.gguf"], ["a"]], ids=str)
def test_overwritten_files_are_loaded_again(root, names):
    with serve(names, cwd=root) as server:
        assert ask(server, names[0]) == "a"
        if names == ["a"]:
            shutil.copytree(root / "b", root / "a", dirs_exist_ok=True)
        else:
            shutil.copyfile(root / "b.gguf", root / "a.gguf")
        assert ask(server, names[0]) == "b" and server.call("/health").status == 200


def test_a_gguf_file_overwritten_under_a_running_model_gives_no_wrong_text(root):
    with LLM(root / "a.gguf") as llm:
        shutil.copyfile(root / "b.gguf", root / "a.gguf")
        with pytest.raises(FinbackError, match="overwritten"):
            llm.chat("Hi", SamplingParams(max_tokens=9))


def test_no_request_starts_a_download(root, tmp_path, home):
    hub = Hub({path.name: path.read_bytes() for path in (root / "b").iterdir()})
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    env |= {"HOME": str(tmp_path), "OLLAMA_MODELS": ""}
    shutil.copytree(root / "c", root / "acme/tiny")
    try:
        with serve(["a", "acme/tiny"], cwd=root, env=env) as server:
            shutil.rmtree(root / "acme")
            assert (
                server.call("/v1/completions", {"model": "acme/tiny", "prompt": "x"}).status == 404
            )
        assert not hub.downloads
        finback("models", "pull", "acme/tiny", env=env)
        with serve([], env=env) as server:
            finback("models", "rm", "acme/tiny", env=env)
            hub.downloads.clear()
            assert (
                server.call("/v1/completions", {"model": "acme/tiny", "prompt": "x"}).status == 404
            )
            assert not hub.downloads
    finally:
        hub.stop()


def test_each_key_has_its_own_default_model(root):
    mine, theirs = ({"Authorization": f"Bearer {key}"} for key in "12")
    with serve(list("abc"), "--api-key", "1", "--api-key", "2", cwd=root) as server:
        assert ask(server, "c", headers=theirs) == "c" and ask(server, None, headers=mine) == "a"
        assert ask(server, "b", headers=mine) == "b" and ask(server, None, headers=theirs) == "c"


def test_a_second_signal_stops_a_server_that_is_loading(root, tmp_path):
    stuck = "import time, finback.api; finback.api.LLM.load = lambda _: time.sleep(600)"
    (tmp_path / "sitecustomize.py").write_text(stuck, encoding="utf-8")
    with (
        room_for_one(root, env={"PYTHONPATH": str(tmp_path)}) as server,
        server.begin("/v1/completions", {"model": "b", **ENDLESS}) as wire,
    ):
        read_until(wire, b"200 OK")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("Another signal")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_a_limit_on_address_space_is_planned_for(smollm):
    command = ["bash", "-c", 'ulimit -v 6000000; exec "$@"', "-", *COMMAND, "run"]
    done = subprocess.run(
        [*command, smollm, "Hi", "--max-tokens", "5"], capture_output=True, input=b""
    )
    assert done.returncode == 0 and done.stdout, done.stderr


def test_a_model_that_cannot_fit_is_refused_before_the_hub_is_asked(tmp_path):
    hub = Hub({})
    hub.refused = set()  # which records each request
    try:
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        done = finback("run", "r1-70b", "Hi", "--max-memory", "2GB", env=env, status=1)
        assert "only 2.00 GB is available" in done.stderr and not hub.refused
    finally:
        hub.stop()


@pytest.mark.parametrize("seconds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_a_soak_with_room_for_one(root, versions, seconds):
    """c.gguf is overwritten in place, in turn with the models that say c and d."""

    def replace_files():
        noise = random.Random(0)
        while time.monotonic() < end:
            time.sleep(noise.uniform(0.5, 2))
            shutil.copyfile(versions / f"{noise.choice('cd')}.gguf", root / "c.gguf")

    def client(seed):
        noise, answered = random.Random(seed), 0
        while time.monotonic() < end:
            model, protocol = noise.choice(list(letters)), noise.choice(list(protocols.PATHS))
            leaves, path = noise.random() < 0.4, protocols.PATHS[protocol]
            limit = 20000 if leaves else 40
            body = protocols.body(
                protocol, model, "x", [("user", "Hi", "")], limit=limit, stream=leaves
            )
            if leaves:
                with server.begin(path, body):
                    time.sleep(noise.choice([0, 0.05, 0.3, 1]))  # without reading
            elif (response := server.call(path, body)).status == 200:
                said = set(re.findall(r"([a-d])\1{8}", json.dumps(response.json)))
                assert len(said) == 1 and said <= set(letters[model]), response.text
                answered += 1
            else:  # only the model whose file was being written just then may fail
                assert model == "c.gguf" and response.status in (500, 503), response.text
        return answered

    letters = {"a": "a", "b.gguf": "b", "c.gguf": "cd"}
    with room_for_one(root, list(letters)) as server, ThreadPoolExecutor(7) as pool:
        end = time.monotonic() + seconds
        replacing, answered = pool.submit(replace_files), sum(pool.map(client, range(6)))
        replacing.result()
        shutil.copyfile(versions / "d.gguf", root / "c.gguf")
        assert [ask(server, model) for model in letters] == list("abd") and len(loaded(server)) == 1
        assert answered and "This is a bug" not in server.log
        with blocked(server, "a"), server.begin("/v1/completions", {"model": "b.gguf", **ENDLESS}):
            server.process.send_signal(signal.SIGTERM)
            server.wait_for("Another signal")
            began = time.monotonic()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        exit_seconds, loads = time.monotonic() - began, server.log.count("Loaded")
        print(
            f"{answered} replies, {loads} loads; exit {exit_seconds:.2f} s after the second signal"
        )
