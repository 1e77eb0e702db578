"""Several models in one server, which has memory for two."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ollama
import psutil
import pytest
from support import gguf_files, protocols, scripted
from support.hub import Hub
from support.server import serve, until

from finback import LLM

NAMES = ["a", "b", "c"]
CACHE = 1 << 20


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each model says its own name for ever."""
    folder = tmp_path_factory.mktemp("models")
    for name in NAMES:
        (folder / name).mkdir()
        scripted.save(folder / name, ["Hm"], [name * 9], loop=True)
    return folder


@contextmanager
def room_for_two(root, *flags):
    budget = LLM(root / "a", lazy=True, kv_cache_memory=CACHE).plan.held_memory * 5 // 2
    with serve(
        NAMES, "--max-memory", budget, "--kv-cache-memory", CACHE, *flags, cwd=root
    ) as server:
        server.budget = budget
        yield server


def loaded(server):
    return sorted(model["name"] for model in server.call("/api/ps").json["models"])


def ask(server, model, protocol="chat"):
    return protocols.ask(server, protocol, model, "x", [("user", "Hi", "")], limit=12).text[:9]


def test_they_load_on_demand_and_the_idlest_makes_room(root):
    with room_for_two(root) as server:
        assert loaded(server) == []
        assert [ask(server, name) for name in "aba"] == ["a" * 9, "b" * 9, "a" * 9]
        threads = psutil.Process(server.process.pid).num_threads()
        assert ask(server, "c") == ask(server, None) == "c" * 9 and loaded(server) == ["a", "c"]
        assert psutil.Process(server.process.pid).num_threads() <= threads + 2
        assert 'model_name="b"' in server.call("/metrics").text
        for path in (str(root / "a"), "./a", "../a", "smollm2-135m"):
            assert server.call("/v1/completions", {"model": path, "prompt": "x"}).status == 404

        server.ollama().generate("a", keep_alive=0)
        server.ollama().generate("c", "Hi", keep_alive=0.1, options={"num_predict": 3})
        until(lambda: loaded(server) == [])


def test_none_is_unloaded_in_mid_reply_and_a_busy_one_keeps_no_other_out(root):
    with room_for_two(root) as server, ThreadPoolExecutor() as pool:
        asked = {"prompt": "x", "max_tokens": 3000, "stream": True}
        streams = [server.openai().completions.create(model=name, **asked) for name in "ab"]
        waiting = pool.submit(ask, server, "c")
        texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
        assert texts == ["a" * 27000, "b" * 27000] and waiting.result() == "c" * 9


def test_one_that_fails_to_load_harms_no_other(root, tmp_path):
    for name in NAMES:
        (tmp_path / name).mkdir()
        scripted.save(tmp_path / name, ["Hm"], [name * 9])
    with room_for_two(tmp_path) as server:
        assert ask(server, "a") == "a" * 9
        weights = (file := tmp_path / "b/model.safetensors").read_bytes()
        file.write_bytes(weights[:999])
        failed = server.call("/v1/completions", {"model": "b", "prompt": "x"})
        assert failed.status == 500 and "b could not be loaded" in failed.text
        assert ask(server, "c") == "c" * 9 and loaded(server) == ["a", "c"]
        file.write_bytes(weights)
        assert ask(server, "b") == "b" * 9 and server.call("/health").status == 200


def test_with_no_name_it_offers_what_the_machine_has_and_can_pull(root, tmp_path, home):
    file = gguf_files.write(root / "a", tmp_path / "a.gguf", gguf_files.Type.F32)
    gguf_files.add_to_ollama(tmp_path / ".ollama/models", "own:7b", file)
    hub = Hub({path.name: path.read_bytes() for path in (root / "b").iterdir()})
    env = {
        "HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ENDPOINT": hub.url,
        "OLLAMA_MODELS": "",
        "HF_HUB_OFFLINE": "0",
    }
    try:
        with serve([], "--host", "0.0.0.0", env=env) as public:
            assert public.call("/api/pull", {"model": "acme/tiny"}).status == 403
        with serve([], env=env, cwd=root) as server:
            client = server.ollama()
            assert ask(server, "own:7b") == "a" * 9 and not hub.downloads
            for name in ("a", str(root / "a"), "llama3:8b", "acme/missing"):
                with pytest.raises(ollama.ResponseError):
                    list(client.pull(name, stream=True))
            assert [line.status for line in client.pull("hf.co/acme/tiny", stream=True)][
                -1
            ] == "success"
            assert {model.id for model in server.openai().models.list()} == {"own:7b", "acme/tiny"}
            assert ask(server, "hf.co/acme/tiny") == "b" * 9
    finally:
        hub.stop()


@pytest.mark.parametrize("seconds", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_a_soak(root, seconds):
    def client(seed):
        noise, waits = random.Random(seed), []
        while time.monotonic() < end:
            model, protocol, began = (
                noise.choice(NAMES),
                noise.choice(list(protocols.PATHS)),
                time.monotonic(),
            )
            if noise.random() < 0.3:
                body = protocols.body(
                    protocol,
                    model,
                    "x",
                    [("user", "Hi", "")],
                    limit=3000,
                    stream=noise.random() < 0.5,
                )
                with server.begin(protocols.PATHS[protocol], body):
                    time.sleep(noise.random() / 10)
            else:
                assert ask(server, model, protocol) == model * 9
                waits.append(time.monotonic() - began)
            assert (
                sum(each["size"] for each in server.call("/api/ps").json["models"]) <= server.budget
            )
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
        return waits

    with room_for_two(root) as server, ThreadPoolExecutor(8) as pool:
        end, memory = time.monotonic() + seconds, []
        waits = [wait for own in pool.map(client, range(8)) for wait in own]
        print(
            f"{len(waits)} replies, the slowest in {max(waits):.1f} s; "
            f"{server.log.count('Loaded')} loads; {max(memory)} of {server.budget} bytes"
        )
        assert server.log.count("Unloaded") > 1 and max(memory) < server.budget
        assert not re.findall(r" 5\d\d \d\S*s|Traceback", server.log)
        until(lambda: server.metric("num_requests_running") == 0)
