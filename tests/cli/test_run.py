import json
import re
import subprocess
import sys
from dataclasses import fields

import pytest
from support.shell import COMMAND, finback

from finback import SamplingParams, machine
from finback.options import LoadOptions


@pytest.fixture
def model(script):
    return script(["Let", " me", " see."], ["**Nö**", ", 13*17."])


def test_stdout_carries_only_the_answer(model):
    done = finback("run", model, "Is 221 prime?", "--threads", 3)
    assert done.stdout == "**Nö**, 13*17.\n"
    assert "Let me see." in done.stderr and "\x1b" not in done.stderr
    assert re.search(
        r"9 tokens \(5 thinking\) · first in .* s · .* tok/s · .* 3 threads", done.stderr
    )


def test_thinking_hidden_or_off(model):
    hidden, off = (finback("run", model, "?", "--think", think) for think in ("hide", "off"))
    assert hidden.stdout == off.stdout == "**Nö**, 13*17.\n"
    assert "Let" not in hidden.stderr + off.stderr
    assert "(5 thinking)" in hidden.stderr and "3 tokens ·" in off.stderr


def test_json_with_the_prompt_on_stdin_and_either_spelling_of_flags(model):
    flags = ["--json", "--max_tokens=7", "-p", "fp16", "-e", "cpu", "--no-enable_prefix_caching"]
    reply = json.loads(finback("run", "-m", model, *flags, stdin="\ufeffhé\r\n").stdout)
    assert list(reply) == [
        "reasoning",
        "text",
        "finish_reason",
        "token_ids",
        "usage",
        "timings",
        "thinking_ended",
    ]
    assert [*reply.values()][:3] == ["Let me see.", "**Nö**", "length"]
    assert reply["usage"]["prompt_tokens"] == 8


def test_a_prompt_from_powershell_is_utf16(model):
    reply = json.loads(finback("run", model, "--json", stdin="hé\r\n".encode("utf-16")).stdout)
    assert reply["usage"]["prompt_tokens"] == 8


def test_flags_that_take_lists_and_json(model):
    flags = [
        "--stop",
        "x",
        "--stop",
        "13",
        "--logit-bias",
        '{"5": -1}',
        "--kv-cache-memory",
        "1MiB",
    ]
    assert (
        finback("run", "-m", model, "Why?", "--system", "Be brief.", *flags).stdout == "**Nö**, \n"
    )


def test_a_locale_that_is_not_utf8(model):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert finback("run", model, stdin="é", env=env).stdout == "**Nö**, 13*17.\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], "", "There is no prompt"),
        ([], b"caf\xe9", "not UTF-8"),
        (["hi", "--temperature", "-1"], "", "temperature should be"),
        (["hi", "--logit-bias", "5"], "", "--logit-bias takes JSON"),
        (["hi", "-m", "r1-7b"], "", "Two models"),
        (["a long question", "--max-model-len", "8"], "", "has 20 tokens, but the context of 8"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_any_packing(model, home, arguments, stdin, message):
    done = finback("run", model, *arguments, stdin=stdin, status=2)
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert done.stdout == "" and not home.exists()


def test_a_question_with_no_model_is_shown_its_place():
    assert 'finback run r1-1.5b "Is it so?"' in finback("run", "Is it so?", status=2).stderr


def test_ollamas_commands_are_told_their_match():
    done = finback("pull", "deepseek-r1:7b", status=2)
    assert "`finback models pull MODEL`" in done.stderr


def test_verbose_adds_the_traceback():
    assert "Traceback" in finback("run", "nothing", "hi", "--verbose", status=2).stderr


def test_a_reader_that_leaves_ends_the_run_quietly(script):
    command = [*COMMAND, "run", script(["Hm"], ["on "], loop=True), "Go"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(6) == b"on on "
        process.stdout.close()
        errors = process.stderr.read()
    assert b"Error" not in errors and b"error" not in errors


def test_help_has_every_option_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env={"COLUMNS": "300"})
    for field in (*fields(LoadOptions), *fields(SamplingParams)):
        assert f"--{field.name.replace('_', '-')}" in done.stdout
    assert re.search(r"(?s)The reply:.*--think .*The model:.*How it runs:.*-tp", done.stdout)
    assert not re.search(r"\| +(numpy|tokenizers|huggingface_hub|jinja2)\n", done.stderr)


def test_doctor():
    facts = json.loads(finback("doctor", "--json", env={"FINBACK_ISA": "portable"}).stdout)
    assert (facts["instruction_set"], facts["threads"]) == ("portable", machine.default_threads())
    assert machine.instruction_set() in finback("doctor").stdout


def test_removing_a_folders_copies_leaves_the_folder(model, home):
    finback("run", model, "?")
    assert str(model) in finback("models", "list").stdout
    finback("models", "rm", model)
    assert str(model) not in finback("models", "list").stdout
    assert (model / "model.safetensors").exists()
