"""Defaults from a server's flags and from presets, and the limit on thinking."""

import json

import pytest
from support import protocols, scripted
from support.server import serve
from support.shell import finback

from finback import LLM, InputError, SamplingParams
from finback.api.presets import preset_for, preset_names
from finback.generation.defaults import Defaults

HI = [{"role": "user", "content": "Hi"}]
PRESETS = """
[Brief-1.5b]
model = "ponderer"  # beside this file
think-budget = 6
system = "Be brief."

[silent]
model = "ponderer"
think = "off"

[bounded]
model = "ponderer"
max_think_budget = 10
kv_cache_memory = "2MB"

[mistaken]
model = "ponderer"
temprature = 1
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """The presets, of a model that thinks until it is stopped."""
    root = tmp_path_factory.mktemp("presets")
    (root / "ponderer").mkdir()
    scripted.save(root / "ponderer", ["Hm"], ["Yes"], ponder=True)
    (root / "presets.toml").write_text(PRESETS, encoding="utf-8")
    return root / "presets.toml"


@pytest.fixture(autouse=True)
def presets(file, monkeypatch):
    monkeypatch.setenv("FINBACK_PRESETS", str(file))


@pytest.fixture(scope="module")
def server(file):
    env = {"FINBACK_PRESETS": str(file), "HOME": str(file.parent), "HF_HUB_CACHE": str(file.parent)}
    flags = ["--think-budget", 20, "--max-think-budget", 40, "--no-close-loops"]
    with serve([], *flags, "--system", "Be kind, and long-winded.", env=env) as served:
        yield served


def thought(server, model, **fields):
    reply = server.call("/v1/chat/completions", {"model": model, "messages": HI, **fields}).json
    assert reply["choices"][0]["message"]["content"] == "Yes"
    return (reply["choices"][0]["message"]["reasoning"] or "").count("Hm")


def test_a_preset_is_a_model_in_python_and_the_shell(file):
    plain = LLM(file.parent / "ponderer")
    wanted = plain.chat(
        [{"role": "system", "content": "Be brief."}, *HI], SamplingParams(think_budget=6)
    )
    reply = LLM("brief-1.5B").chat("Hi")
    assert (reply.token_ids, reply.usage.prompt_tokens) == (
        wanted.token_ids,
        wanted.usage.prompt_tokens,
    )
    assert (
        json.loads(finback("run", "brief-1.5b", "Hi", "--json").stdout)["token_ids"]
        == wanted.token_ids
    )
    shown = finback("chat", "brief-1.5b", stdin="/show\nHi\n")
    assert (
        "think_budget 6" in shown.stderr and "Be brief." in shown.stderr and "Yes" in shown.stdout
    )
    assert LLM("bounded", lazy=True).options.kv_cache_memory == 2_000_000
    assert LLM("bounded", lazy=True, kv_cache_memory="1MiB").options.kv_cache_memory == 1 << 20


def test_an_option_set_to_its_usual_value_still_overrides_a_preset():
    llm, limit = LLM("silent"), {"max_tokens": 40}
    assert not llm.chat("Hi", SamplingParams(**limit)).reasoning
    assert llm.chat("Hi", SamplingParams(think="show", **limit)).reasoning
    printed = finback("run", "silent", "Hi", "--think", "show", "--max-tokens", 40, "--json").stdout
    assert json.loads(printed)["reasoning"]


@pytest.mark.parametrize("protocol", protocols.PATHS)
def test_a_preset_is_a_model_in_every_protocol(server, protocol):
    said = protocols.ask(
        server, protocol, "brief-1.5b:latest", "x", [("user", "Hi", "")], limit=500
    )
    assert said.text == "Yes" and 0 < said.reasoning.count("Hm") <= 6


def test_a_request_wins_over_a_preset_and_that_over_the_server(server):
    assert 6 < thought(server, "brief-1.5b", think_budget=15) <= 15
    assert thought(server, "silent") == 0
    assert 15 < thought(server, "silent", enable_thinking=True) <= 20

    def prompt(model, messages):
        tokens = server.call("/tokenize", {"model": model, "messages": messages}).json["tokens"]
        return server.call("/detokenize", {"model": model, "tokens": tokens}).json["prompt"]

    assert "Be brief." in prompt("brief-1.5b", HI) and "Be kind" in prompt("silent", HI)
    assert "Be " not in prompt("brief-1.5b", [{"role": "system", "content": "Mine."}, *HI])


@pytest.mark.parametrize(
    "fields",
    [
        {"think_budget": 9999},
        {"reasoning_effort": "max"},
        {"thinking": {"type": "enabled", "budget_tokens": 9999}},
        {"reasoning_effort": "high", "reserve_answer": False, "max_tokens": 9999},
        {"think_budget": 9999, "max_think_budget": 9999},
    ],
)
def test_no_request_raises_the_limit_on_thinking(server, fields):
    assert 20 < thought(server, "brief-1.5b", **fields) <= 40
    assert 0 < thought(server, "bounded", **fields) <= 10


def test_presets_of_one_model_share_it_and_a_bad_one_harms_no_other(server):
    thought(server, "brief-1.5b"), thought(server, "silent")
    names = {model.id for model in server.openai().models.list()}
    assert names == {"Brief-1.5b", "silent", "bounded"}
    assert server.log.count("Loaded Brief") + server.log.count("Loaded silent") == 1
    assert "Did you mean temperature?" in server.log


def test_a_default_budget_leaves_a_client_its_answer():
    params = Defaults({"think_budget": 512}).for_chat(SamplingParams(max_tokens=520), thinks=True)
    assert params.think_budget == 260


@pytest.mark.parametrize(
    ("defaults", "asked", "wanted"),
    [
        ({"regex": "a", "stop": "b"}, {"choice": ["c"]}, {}),
        ({"temperature": 0.7, "top_k": 3}, {"num_beams": 2}, {"top_k": 3}),
        ({"do_sample": False}, {"temperature": 0.5}, {}),
        ({"think_budget": 0}, {"think": "hide"}, {}),
        ({"think": "hide", "think_budget": 9}, {"reasoning_effort": "low"}, {"think": "hide"}),
        ({"presence_penalty": 1.5, "seed": 1}, {"presence_penalty": 0}, {"seed": 1}),
        ({"think": "off"}, {"chat_template_kwargs": {"enable_thinking": True}}, {}),
    ],
)
def test_defaults_never_contradict_a_request(defaults, asked, wanted):
    layer = Defaults(SamplingParams(**defaults).chosen())
    assert layer.for_chat(SamplingParams(**asked), thinks=True) == SamplingParams(**asked, **wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a\n", "not valid TOML.*line 1"),
        ('model = "x"', "model is in no preset"),
        ("[a]\ntop_p = 3", "preset a: top_p should be"),
        ("[a]\ntop_p = 0.1\nTop-P = 0.2", "given twice"),
        ('[a]\nmax_memory = "lots"', "not a size"),
        ("[a]\nsystem = 3", "system should be"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, monkeypatch, text, message):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    monkeypatch.setenv("FINBACK_PRESETS", str(tmp_path / "p.toml"))
    with pytest.raises(InputError, match=message):
        preset_for("a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(file, monkeypatch, encoding):
    wanted = preset_names(), preset_for("brief-1.5b")
    file.with_name("other.toml").write_text(PRESETS, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("FINBACK_PRESETS", str(file.with_name("other.toml")))
    assert (preset_names(), preset_for("brief-1.5b")) == wanted
