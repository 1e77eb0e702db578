"""`finback eval gsm8k`: its data, its floor, and how it fails and resumes."""

import hashlib
import json
import re
import subprocess
import threading

import pytest
from support import shared
from support.shell import COMMAND

from finback.evals.gsm8k import problems, solvers

ROWS = [{"question": f"What is {n} doubled?", "answer": f"Twice.\n#### {2 * n}"} for n in range(8)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def asked(body):
    return int(re.findall(r"What is (\d+)", body["prompt"])[-1])


def solve(body):
    """Right in the strict form for 0 to 3, right in words for 4 and 5, and then wrong."""
    n = asked(body)
    text = f" #### {2 * n}" if n < 4 else f" It is {2 * n}." if n < 6 else " #### 1"
    return {"choices": [{"text": text, "finish_reason": "length" if n == 7 else "stop"}]}


def counts(report):
    return report["questions"], report["strict"]["correct"], report["flexible"]["correct"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "rows.jsonl").write_text(LINES, encoding="utf-8")
    return tmp_path / "rows.jsonl"


@pytest.fixture
def gsm8k(cli, mock, data, monkeypatch):
    monkeypatch.setattr(solvers, "PAUSES", (0.001,) * 3)
    mock.routes["/v1/completions"] = solve
    flags = ["--base-url", mock.url, "--data", data]
    return lambda *more, status=0: cli("eval", "gsm8k", *flags, *more, status=status)


def test_the_report_and_the_floor(gsm8k, home):
    table = gsm8k("--min", 0.75).out
    assert "mock, 5-shot\n8 questions" in table
    assert "Examples from its other rows" in table
    assert re.search(r"strict-match +4 +0.5000 +0.1890", table)
    assert re.search(r"flexible-extract +6 +0.7500 +0.1637", table)
    assert "1 of the replies reached the token limit" in table

    below = gsm8k("--min", 0.76, "--json", status=1)
    assert (below.json()["passed"], counts(below.json())) == (False, (8, 4, 6))
    assert "6 of 8 (0.7500), is below the floor of 0.76" in below.err
    assert not list(home.rglob("run-*"))


def test_a_key_that_is_given_is_sent(gsm8k, mock):
    gsm8k("--api-key", "secret")
    assert {request.headers["Authorization"] for request in mock.requests} == {"Bearer secret"}


def test_examples_come_from_a_train_file_beside_the_data(gsm8k, mock, data):
    train = data.with_name("train.jsonl")
    train.write_text(LINES.replace("What is", "Take"), encoding="utf-8")
    assert gsm8k("--limit", 1, "--json").json()["examples"] == str(train)
    assert mock.bodies()[0]["prompt"].count("Question: Take") == 5


def test_a_short_file_gives_fewer_examples_and_says_so(gsm8k, data):
    data.write_text("".join(LINES.splitlines(keepends=True)[:3]), encoding="utf-8")
    done = gsm8k("--json")
    assert (done.json()["shots"], counts(done.json())) == (2, (3, 3, 3))
    assert "rows for 2 examples, not 5" in done.err


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(ROWS, indent=2).encode(),
        LINES.replace('"}', ' \\n"}').replace("doubled", "dou\u2028bled").encode(),
        json.dumps([row | {"answer": 2 * n, "id": n} for n, row in enumerate(ROWS)]).encode(),
    ],
    ids=["windows", "powershell", "list", "odd spaces", "bare numbers"],
)
def test_files_as_people_save_them(gsm8k, data, content):
    data.write_bytes(content)
    assert counts(gsm8k("--json").json()) == (8, 4, 6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "holds no problems"),
        (b"PAR1\x15\xff\xfe", "not UTF-8"),
        (LINES.encode() + b"{oops\n", "line 9 is not valid JSON"),
        (b'{"problem": "a", "answer": "#### 1"}', "line 1 lacks a question"),
        (b'[{"question": "a", "answer": "three"}]', "entry 1: the answer does not end in ####"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused(gsm8k, mock, data, content, words):
    data.write_bytes(content)
    assert words in gsm8k(status=2).err
    assert not mock.requests


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--min 94", "less than or equal to 1"),
        ("-p int8", "--precision is for a model that runs here"),
        ("--chat --num-fewshot 2", "--chat shows no examples"),
        ("--num-fewshot 8", "too few rows"),
        ("--examples nowhere.jsonl", "nowhere.jsonl cannot be read"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(gsm8k, flags, words):
    assert words in gsm8k(*flags.split(), status=2).err


def test_the_published_files_are_fetched_once_and_checked(cli, mock, home, monkeypatch):
    published = shared.path("gsm8k/test.jsonl").read_bytes()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(problems, "SOURCE", mock.url)
    monkeypatch.setitem(problems.SHA256, "train", hashlib.sha256(LINES.encode()).hexdigest())
    mock.routes["/v1/completions"] = lambda _: {"choices": [{"text": " #### 18"}]}
    command = ["eval", "gsm8k", "--base-url", mock.url, "--limit", 2, "--json"]

    assert re.search("cannot be fetched.*--data", cli(*command, status=1).err)
    mock.routes["/test.jsonl"] = lambda _: published[:-1]
    assert re.search("hash differs.*--data", cli(*command, status=1).err)

    mock.routes |= {"/test.jsonl": lambda _: published, "/train.jsonl": lambda _: LINES.encode()}
    assert counts(cli(*command).json()) == (2, 1, 1)
    assert mock.bodies()[0]["prompt"].count("doubled") == 5
    (home / "gsm8k/train.jsonl").write_text("damaged", encoding="utf-8")
    del mock.routes["/test.jsonl"]
    assert counts(cli(*command).json()) == (2, 1, 1)


def test_a_full_queue_is_waited_out_and_a_passing_fault_is_tried_again(gsm8k, mock):
    faults = iter([(429, b"", {})] * 9 + [(503, b"", {}), b"<html>", {"choices": []}])
    mock.routes["/v1/completions"] = lambda body: next(faults, None) or solve(body)
    assert counts(gsm8k("--num-concurrent", 1, "--json").json()) == (8, 4, 6)


def test_a_lasting_fault_gives_no_score_and_loses_no_reply(gsm8k, mock):
    mock.routes["/v1/completions"] = lambda b: solve(b) if asked(b) < 3 else (500, b"Oops", {})
    done = gsm8k("--num-concurrent", 1, status=1)
    assert (done.out, "HTTP 500: Oops" in done.err) == ("", True)

    mock.routes["/v1/completions"], mock.requests = solve, []
    report = gsm8k("--resume", re.search("--resume '(.*)'", done.err)[1], "--json").json()
    assert (counts(report), report["resumed"]) == ((8, 4, 6), 3)
    assert sorted(map(asked, mock.bodies())) == [3, 4, 5, 6, 7]


def test_a_killed_run_goes_on_and_a_second_one_is_kept_out(gsm8k, mock, data, tmp_path):
    stuck, released, file = threading.Event(), threading.Event(), tmp_path / "replies.jsonl"

    def stall(body):
        if asked(body) == 5:
            stuck.set()
            released.wait(60)
        return solve(body)

    mock.routes["/v1/completions"] = stall
    flags = ["--base-url", mock.url, "--data", data, "--resume", file, "--num-concurrent", "1"]
    with subprocess.Popen([*COMMAND, "eval", "gsm8k", *flags]) as first:
        try:
            assert stuck.wait(60)
            assert "Another run is writing" in gsm8k("--resume", file, status=2).err
        finally:
            first.kill()
            released.set()
    report = gsm8k("--resume", file, "--json").json()
    assert (counts(report), report["resumed"]) == ((8, 4, 6), 5)


def test_a_line_cut_anywhere_is_asked_again(gsm8k, tmp_path):
    file = tmp_path / "replies.jsonl"
    flags = ["--resume", file, "--num-concurrent", 1, "--json"]
    assert gsm8k(*flags, "--limit", 3).json()["resumed"] == 0
    assert gsm8k(*flags).json()["resumed"] == 3
    whole = file.read_bytes()
    last = len(whole.splitlines(keepends=True)[-1])
    for cut in (1, 2, last // 2, last - 1):
        file.write_bytes(whole[:-cut])
        assert gsm8k(*flags).json()["resumed"] == 7
        assert file.read_bytes() == whole
    assert counts(gsm8k(*flags, "--limit", 5).json()) == (5, 4, 5)


@pytest.mark.parametrize(
    ("flags", "edit", "words"),
    [
        ("other", None, 'model was "mock", now "other"'),
        ("--max-tokens 9", None, "max_tokens was 256, now 9"),
        ("--chat", None, "chat was false, now true"),
        ("--num-fewshot 2", None, "prompts was"),
        ("", (b'"version": 1', b'"version": 2'), "has format 2"),
        ("", (b'"format"', b'"mine"'), "was not written by"),
        ("", (b"\n", b" "), "was not written by"),
        ("", (b'"index": 0', b'"index: 0'), "line 2 is damaged"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_left_alone(gsm8k, tmp_path, flags, edit, words):
    file = tmp_path / "replies.jsonl"
    gsm8k("--resume", file, "--limit", 1)
    content = file.read_bytes().replace(*edit or (b"", b"")) + b'{"index": 1, "te'
    file.write_bytes(content)
    assert words in gsm8k("--resume", file, *flags.split(), status=2).err
    assert file.read_bytes() == content


def test_a_chat_is_scored_on_its_answer_and_never_on_its_thought(cli, script, data, tmp_path):
    model = script(["Maybe ", r"\boxed{2}"], [r"\boxed{", "4}", " in 6 steps"])
    command = ["eval", "gsm8k", model, "--chat", "--data", data, "--json"]
    assert counts(cli(*command, "--limit", 2).json()) == (2, 0, 0)
    resumed = [*command, "--limit", 3, "--resume", tmp_path / "replies.jsonl"]
    assert counts(cli(*resumed).json()) == (3, 1, 1)
    assert 'precision was "int4-imatrix", now "fp32"' in cli(*resumed, "-p", "fp32", status=2).err
    cut_short = cli(*command, "--max-tokens", 2).json()
    assert (counts(cut_short), cut_short["truncated"]) == ((8, 0, 0), 8)


@pytest.mark.parametrize(
    ("message", "right"),
    [
        ({"reasoning_content": r"\boxed{1}", "content": r"\boxed{0}"}, 1),
        ({"reasoning": r"\boxed{0}", "content": None}, 0),
        ({"content": "So \\boxed{1}\n</think>\n\nIt is 0."}, 1),
        ({"content": "<think>\nSo \\boxed{0}"}, 0),
    ],
)
def test_a_servers_thought_is_set_aside_wherever_it_comes(gsm8k, mock, message, right):
    mock.routes["/v1/chat/completions"] = lambda _: {"choices": [{"message": message}]}
    assert gsm8k("--chat", "--limit", 1, "--json").json()["flexible"]["correct"] == right
    [body] = mock.bodies("/v1/chat/completions")
    assert body.keys() == {"model", "messages", "seed"}
    assert body["messages"][0]["content"].startswith("What is 0 doubled?\n")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        *((f"Why?;{cell}", "#### 1200") for cell in ("1200.0", "1,200", "1 200", "1.2E+03")),
        *((row, None) for row in ("Why?;1.200", "Why?;1,2", "Total;1200")),
    ],
)
def test_a_tables_numbers_are_read_or_refused_as_ambiguous(tmp_path, row, answer):
    (file := tmp_path / "data.csv").write_text(f"Question;Answer\n{row}\n", encoding="utf-8")
    if answer:
        assert problems.read_problems(file)[0].answer == answer
    else:
        with pytest.raises(ValueError, match=r"line 2.*(two ways|totals)"):
            problems.read_problems(file)
