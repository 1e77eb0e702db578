import json
import subprocess

import pytest
from support import scripted, tiny
from support.shell import COMMAND

from finback import LLM, SamplingParams
from finback.cli.conversation import Conversation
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
        repl = Repl(
            llm := LLM(script(["Hm"], ["Yes"]), **options), llm.options, SamplingParams(), system
        )
        repl.run(lines)
        return repl.conversation

    return run


def contents(conversation):
    return [message.content for message in conversation.messages()]


def test_turns_retry_and_clear(chat, capsys):
    assert contents(chat("a", "", "b", "/retry")) == ["a", "Yes", "b", "Yes"]
    assert capsys.readouterr().out == "Yes\n" * 3
    assert contents(chat("a", "/clear", "b", "/exit", "c", system="s")) == ["s", "b", "Yes"]


def test_blocks_of_lines_and_paths_are_questions(chat):
    lines = ['"""one', "", "/clear", 'two"""', "/etc/hosts is what?"]
    assert contents(chat(*lines))[::2] == ["one\n\n/clear\ntwo", "/etc/hosts is what?"]


def test_settings_in_ollamas_words_and_ours(chat, capsys):
    lines = ["/set parameter num_predict 1", "a", "/set max_tokens default", "/set nothink", "b"]
    lines += ["/think", "/set temperature hot", "/set size 1", "c", '/set system """Be', 'brief"""']
    done = chat(*lines, "/show", "/bye", "d")
    assert [(turn.content, turn.reasoning) for turn in done.turns[3::2]] == [
        ("Yes", ""),
        ("Yes", "Hm"),
    ]
    assert done.turns[1].content == "" and done.system == "Be\nbrief" and len(done.turns) == 6
    said = capsys.readouterr().err
    assert said.count("error:") == 2 and "System prompt: Be" in said and "Context: " in said


def test_another_model_goes_on_and_a_bad_one_loses_nothing(chat, tmp_path, capsys):
    (other := tmp_path / "other").mkdir()
    scripted.save(other, ["Hm"], ["No"])
    lines = ["a", "/model nothing", f"/model {tmp_path}", "b", f"/model {other}", "c"]
    assert contents(chat(*lines)) == ["a", "Yes", "b", "Yes", "c", "No"]
    assert capsys.readouterr().err.count("error:") == 2


def test_a_file_goes_with_the_next_message(chat, tmp_path, capsys):
    (tmp_path / "a b.md").write_text("Ça\r\n```\r\n", encoding="utf-16", newline="")
    (tmp_path / "c.bin").write_bytes(b"a\0b")
    asked = contents(chat("/file a b.md", "/file c.bin", "/file .", "Why?", "And?"))[::2]
    assert asked == ["a b.md:\n````\nÇa\n```\n````\n\nWhy?", "And?"]
    assert capsys.readouterr().err.count("error:") == 2


def test_a_resumed_chat_is_saved_after_each_reply(script, tmp_path):
    tiny.write_json(path := tmp_path / "chat.json", SAVED_BY_VERSION_1)
    command = [*COMMAND, "chat", script(["Hm"], ["Yes"]), "--resume", path]
    subprocess.run(command, input=b"a\n/clear\nb\n", check=True, capture_output=True)
    assert contents(Conversation.load(path)) == ["Be brief.", "Ça va?", "Yes", "a", "Yes"]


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
