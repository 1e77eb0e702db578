"""Keys, hosts, origins, limits and flags."""

import asyncio
import json
import socket
from contextlib import nullcontext

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import serve
from support.shell import finback

from finback.options import ServeOptions
from finback.server.errors import ApiError
from finback.server.guards import Access, nesting
from finback.server.serving import hosts_for

ASK = {"prompt": "Hi", "max_tokens": 1}
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def plain(tiny_model):
    with serve(tiny_model("qwen2")) as running:
        yield running


@pytest.fixture(scope="module")
def locked(tiny_model):
    flags = ["--api-key", "sesame", "--api_key=other", "--allowed-hosts", "*.example.test"]
    flags += ["--allowed-origins", '["https://app.example.test"]', "--metrics-prefix", "vllm"]
    flags += ["--trust-remote-code", "--reasoning-parser", "deepseek_r1", "--tool_call_parser=x"]
    flags += ["--port", 1, "--server-port", 0, "--no-enable_prefix_caching", "--max_model_len", 99]
    with serve(tiny_model("qwen2"), *flags, "--load_dummy", "zero") as running:
        yield running


def test_by_default_it_listens_on_loopback_alone(plain):
    import psutil

    sockets = psutil.Process(plain.process.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example.test"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "192.168.1.20:8000"}, 200),
        ({"Host": "host.docker.internal.example.test"}, 403),
        ({"Origin": "http://localhost.example.test"}, 403),
        ({"Origin": "http://127.0.0.1.example.test:80"}, 403),
        ({"Origin": "https://example.test/app://"}, 403),
        ({"Origin": "chrome-extension://abc"}, 403),
        ({"Origin": "https://app.example.test", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),
        ({"Authorization": "Bearer None"}, 200),
    ],
)
def test_foreign_hosts_and_origins_are_refused(plain, headers, status):
    response = plain.call("/v1/completions", ASK, headers)
    assert response.status == status
    assert response.getheader("access-control-allow-origin") is None


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost", "https://localhost:3000", "http://127.0.0.1:5173", "http://[::1]:1"),
        *(
            "app://obsidian.md",
            "tauri://localhost",
            "http://tauri.localhost",
            "vscode-webview://1a",
        ),
    ],
)
def test_local_pages_and_desktop_apps_may_call(plain, origin):
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    preflight = plain.call("/v1/completions", headers=asked, method="OPTIONS")
    for response in (preflight, plain.call("/v1/completions", ASK, {"Origin": origin})):
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, origin)


def test_allowed_hosts_and_origins_pass(locked):
    origin = {"Origin": "https://app.example.test", "Host": "llm.example.test:443"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for response, status in (
        (locked.call("/v1/completions", None, origin | asking, "OPTIONS"), 200),
        (locked.call("/v1/completions", ASK, origin | KEY), 200),
        (locked.call("/v1/completions", ASK, origin), 401),
    ):
        assert response.status == status
        assert response.getheader("access-control-allow-origin") == origin["Origin"]
    assert locked.call("/v1/completions", ASK, KEY | {"Origin": "https://b.test"}).status == 403
    assert locked.call("/v1/completions", ASK, KEY | {"Host": "b.test"}).status == 403


def test_a_key_guards_every_route_that_does_work(locked):
    for key in ("sesame", "other"):
        assert locked.openai(key).models.list().data
    with pytest.raises(openai.AuthenticationError):
        locked.openai("sesam").models.list()
    assert locked.call("/v1/models", None, {"Authorization": "Bearer sésame"}).status == 401
    paths = locked.call("/openapi.json").json["paths"]
    for path in [*paths, "/chat/completions", "/completions", "/models"]:
        assert locked.call(path).status == (200 if path in ("/health", "/metrics") else 401)
    assert "sesame" not in locked.log


def test_flags_in_either_spelling_take_effect_or_give_a_notice(locked):
    for flag in ("--trust-remote-code", "--reasoning-parser", "--tool-call-parser", "--port 1"):
        assert f"{flag} has no effect" in locked.log
    assert locked.openai("sesame").models.list().data[0].max_model_len == 99
    for _ in range(2):
        usage = locked.call("/v1/completions", ASK, KEY).json["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert locked.metric("vllm:generation_tokens_total") >= 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON object"),
        (b"[1]", "JSON object"),
        (b'{"prompt": ', "not JSON"),
        (b'{"prompt": "\xff"}', "body"),
        (b'{"prompt": "\\ud800"}', "Unicode"),
        (b'{"prompt": "x", "model": null, "temperature": NaN}', "temperature"),
        (b'{"prompt": "x", "seed": ' + b"9" * 5000 + b"}", "body"),
        (b'{"prompt": "x", "a": ' + b"[" * 100_000, "nested more than 64"),
        (json.dumps({"prompt": ["x"] * 2000}).encode(), "2000 sequences"),
    ],
    ids=range(9),
)
def test_malformed_bodies_get_a_400_with_the_cause(plain, body, cause):
    response = plain.call("/v1/completions", body)
    assert response.status == 400
    assert cause in response.json["error"]["message"]


def test_an_oversized_body_is_refused_whether_it_says_so_or_not(plain):
    declared = plain.call("/v1/completions", b"", {"Content-Length": str(1 << 40)})
    chunked = plain.call("/v1/completions", iter([b" " * (1 << 20)] * 17))
    assert declared.status == chunked.status == 413


def test_unknown_routes_and_methods_fail_in_the_same_shape(plain):
    for response, status in ((plain.call("/v2"), 404), (plain.call("/v1/completions"), 405)):
        assert response.status == status
        assert set(response.json["error"]) == {"message", "type", "param", "code"}


documents = st.recursive(
    st.text('[]{}"\\a', max_size=5),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[{"\\', max_size=3), inner),
    max_leaves=12,
)


@given(documents)
def test_nesting_is_that_of_the_parsed_document(document):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)

    assert nesting(json.dumps(document).encode()) == depth(document)


def test_what_cannot_be_served_is_said_in_one_message(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = finback("serve", folder, "--port", taken.getsockname()[1], status=1)
    assert "Pick another --port" in done.stderr
    assert "is empty" in finback("serve", folder, "--api-key", "", status=2).stderr
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert weights.name in finback("serve", "--model", folder, "--port", 0, status=2).stderr


def test_keys_and_salts_keep_cached_prompts_apart(tiny_model):
    def cached(key, **fields):
        body = {"prompt": "A secret that fills a page or two. " * 4, "max_tokens": 1} | fields
        usage = server.call("/v1/completions", body, {"Authorization": f"Bearer {key}"}).json[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with serve(tiny_model("qwen2"), "--api-key", "one", "--api-key", "two") as server:
        assert [cached("one"), cached("one"), cached("two", num_beams=2)] == [False, True, False]
        assert [cached(key, cache_salt="s") for key in ("one", "one", "two")] == [
            False,
            True,
            False,
        ]


def test_a_key_cannot_close_another_keys_thought(script):
    folder = script([" Hm."], ["Yes"], ponder=True)
    with serve(folder, "--api-key", "one", "--api-key", "two") as server:
        stream = server.openai("one").chat.completions.create(
            model="",
            messages=[{"role": "user", "content": "Go"}],
            stream=True,
            extra_body={"close_loops": False},
        )
        route = f"/v1/chat/completions/{next(stream).id}/answer_now"
        headers = ({"Authorization": f"Bearer {key}"} for key in ("two", "one"))
        assert [server.call(route, {}, each).status for each in headers] == [404, 204]


@pytest.mark.parametrize(
    ("host", "known"),
    [
        ("localhost:8000", True),
        ("192.168.1.5:8000", True),
        ("[fd00::1]", True),
        ("finback:8000", True),
        ("host.docker.internal", True),
        ("rebound.example.test", False),
        ("rebound.example.test.", False),
    ],
)
def test_an_open_server_answers_only_to_names_that_no_stranger_can_register(host, known):
    async def app(*_):
        pass

    scope = {"type": "http", "path": "/", "headers": [(b"host", host.encode())], "state": {}}
    guard = Access(app, hosts_for(ServeOptions(host="0.0.0.0"), private=False, keys=[]), [], [])
    with nullcontext() if known else pytest.raises(ApiError, match="--allowed-hosts"):
        asyncio.run(guard(scope, None, None))


def test_a_model_answers_to_its_short_name_and_its_hub_id(smollm):
    with serve("smollm2-135m") as server:
        names = ("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-360m")
        statuses = [server.call("/v1/completions", ASK | {"model": name}).status for name in names]
    assert statuses == [200, 200, 404]
