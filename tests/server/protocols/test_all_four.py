"""What holds in every protocol."""

import json
import re
from http.client import HTTPResponse

import pytest
from support import protocols, scripted, shared, tiny
from support.rig import in_process
from support.server import serve, until

TEMPLATES = [
    "DeepSeek-R1-0528/chat_template.jinja",
    "DeepSeek-R1-Distill-Llama-8B/chat_template.jinja",
]
each_protocol = pytest.mark.parametrize("protocol", protocols.PATHS)


def test_one_seed_gives_one_reply(server):
    def ask(protocol, seed):
        return protocols.ask(
            server, protocol, "random", "Be brief.", [("user", "Hi", "")], limit=60, seed=seed
        )._replace(cached_tokens=0)

    [reply] = {ask(protocol, 5) for protocol in protocols.PATHS}
    assert len(reply.reasoning) > 20 and ask("chat", 6) != reply


@each_protocol
def test_min_tokens_holds_off_the_end(server, protocol):
    body = protocols.body(protocol, "talker", "Be brief.", [("user", "Hi", "")], limit=40)
    plain, held = (
        server.call(protocols.PATHS[protocol], body | more).text
        for more in ({}, {"min_tokens": 40})
    )
    is_cut = re.compile('"(length|max_tokens|incomplete)"[,}]').search
    assert is_cut(held) and not is_cut(plain)


@pytest.fixture(scope="module", params=["dummy", *TEMPLATES])
def templated(request, tmp_path_factory, shared_home):
    folder = scripted.save(tmp_path_factory.mktemp("script"), ["Hm."], ["Yes."])
    if request.param != "dummy":
        template = shared.text(f"model-cards/{request.param}")
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with serve(folder, "--threads", 1) as served:
        yield served


@each_protocol
@pytest.mark.parametrize("sends_thoughts", [False, True])
def test_an_agent_pays_only_for_what_is_new(templated, protocol, sends_thoughts):
    """Its header changes at each turn, and one more system message comes with each."""
    turns, last, preamble = [], None, f"{protocol} {sends_thoughts} " + "Follow the rules. " * 50
    for number in range(10):
        turns += [("user", f"Question {number}", ""), ("system", f"Reminder {number}", "")]
        said = protocols.ask(
            templated, protocol, None, preamble, turns, limit=20, header=f"cch={number}"
        )
        # But for the opening of the thought, which a finished turn may lack.
        assert last is None or last.prompt_tokens - 2 <= said.cached_tokens < said.prompt_tokens
        turns.append(("assistant", said.text, "A thought." * sends_thoughts))
        last = said


@each_protocol
def test_a_stream_is_kept_alive_during_prefill_and_leaving_it_frees_the_engine(
    protocol, script, monkeypatch
):
    monkeypatch.setattr("finback.server.response._KEEP_ALIVE_SECONDS", 0.02)
    with in_process(script(["Hm"], ["a"], loop=True)) as rig:
        rig.allowed = 0
        rig.load()
        body = protocols.body(protocol, None, "x", [("user", "Hi", "")], limit=10**5, stream=True)
        with rig.begin(protocols.PATHS[protocol], body) as wire:
            (response := HTTPResponse(wire)).begin()
            lines = [response.readline().decode() for _ in range(15)]
            response.close()
        if protocol == "ollama":
            assert all(json.loads(line)["message"]["content"] == "" for line in lines)
        else:
            beat = {
                "chat": "\n",
                "responses": "event: response.in_progress\n",
                "messages": "event: ping\n",
            }
            assert lines.count(beat[protocol]) >= 3
        until(lambda: rig.metric("request_success_total") == 1)
        rig.allowed = float("inf")
        until(lambda: not rig.scheduler.busy)
        assert rig.steps <= 2
