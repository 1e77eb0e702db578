import json

import pytest
from support import tiny

from finback import LLM, SamplingParams
from finback.cli.repl import Repl

SAVED_BY_VERSION_1 = {
    "format": "finback-chat",
    "version": 1,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Ça va?"},
        {"role": "assistant", "content": "Yes", "reasoning": "Hm"},
    ],
}


@pytest.fixture
def chat(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*lines, system=None, **options):
        repl = Repl(LLM(script(["Hm"], ["Yes"]), **options), SamplingParams(), system)
        repl.run(lines)
        return repl.conversation

    return run


def contents(conversation):
    return [message["content"] for message in conversation.messages()]


def test_turns_retry_and_clear(chat, capsys):
    assert contents(chat("a", "", "b", "/retry")) == ["a", "Yes", "b", "Yes"]
    assert capsys.readouterr().out == "Yes\n" * 3
    assert contents(chat("a", "/clear", "b", "/exit", "c", system="s")) == ["s", "b", "Yes"]


def test_blocks_of_lines_and_paths_are_questions(chat):
    lines = ['"""one', "", "/clear", 'two"""', "/etc/hosts is what?"]
    assert contents(chat(*lines))[::2] == ["one\n\n/clear\ntwo", "/etc/hosts is what?"]


def test_the_saved_format(chat, tmp_path):
    saved = chat("Ça va?", "/save my chat.json", "/save 'my chat.json'", system="Be brief.")
    assert json.loads((tmp_path / "my chat.json").read_bytes()) == SAVED_BY_VERSION_1
    assert chat("/load my chat.json") == saved


def test_mistakes_are_reported_and_lose_nothing(chat, tmp_path, capsys):
    (tmp_path / "notes.txt").write_bytes(b"precious")
    tiny.write_json(tmp_path / "newer.json", SAVED_BY_VERSION_1 | {"version": 2})
    mistakes = {
        "/frob": "no command /frob",
        "/save": "needs a file's name",
        "/save notes.txt": "exists and is not a saved chat",
        "/save no/such/folder.json": "No such file",
        "/load gone.json": "No such file",
        "/load notes.txt": "not valid JSON",
        "/load newer.json": "newer Finback",
        "x" * 100: "has room for",
    }
    assert contents(chat("/retry", "a", *mistakes, max_model_len=64)) == ["a", "Yes"]
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    for error, wanted in zip(errors, ["nothing to retry", *mistakes.values()], strict=True):
        assert wanted in error
    assert (tmp_path / "notes.txt").read_bytes() == b"precious"


def test_when_the_context_fills_the_oldest_turns_go_but_are_still_saved(chat, tmp_path, capsys):
    questions = [letter * 10 for letter in "abcde"]
    conversation = chat(*questions, "/save all.json", system="s", max_model_len=64)
    assert contents(conversation) == ["s", "c" * 10, "Yes", "d" * 10, "Yes", "e" * 10, "Yes"]
    assert capsys.readouterr().err.count("the oldest turn was left out") == 2
    assert len(json.loads((tmp_path / "all.json").read_bytes())["messages"]) == 11


def test_saving_replaces_only_an_earlier_state_of_the_same_chat(chat, tmp_path, capsys):
    def saved():
        return [m["content"] for m in json.loads((tmp_path / "c.json").read_bytes())["messages"]]

    chat("a", "/save c.json", "b", "/retry", "/save c.json", "/clear", "/save c.json")
    chat("/save c.json", "other", "/save c.json")
    assert saved() == ["a", "Yes", "b", "Yes"]
    assert capsys.readouterr().err.count("holds another chat") == 3
    chat("/load c.json", "c", "/save c.json")
    assert saved()[::2] == ["a", "b", "c"]
