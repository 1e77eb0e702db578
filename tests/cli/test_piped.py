"""`cat FILE | finback run MODEL PROMPT`"""

import json
import subprocess

import pytest
from support.shell import COMMAND, finback

FLAGS = ["--json", "--max-tokens", "1"]


@pytest.mark.parametrize(
    ("words", "piped", "asked"),
    [
        (["Explain this"], "x = 1\n".encode("utf-16"), "Explain this\n\nx = 1"),
        (["Explain this", "--no-stdin"], "x = 1", "Explain this"),
        (["Explain this"], "", "Explain this"),
    ],
)
def test_the_prompt_and_what_is_piped_both_reach_the_model(llm, words, piped, asked):
    done = finback("run", llm.name, *words, *FLAGS, stdin=piped)
    tokens = json.loads(done.stdout)["usage"]["prompt_tokens"]
    assert tokens == len(llm.prompter.prompt(asked).tokens)


def test_a_slow_writer_is_waited_for_with_a_notice(llm):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "run", llm.name, "Hi", *FLAGS], **streams) as process:
        assert b"Waiting for standard input" in process.stderr.readline()
        tokens = json.loads(process.communicate(b"late")[0])["usage"]["prompt_tokens"]
    assert tokens == len(llm.prompter.prompt("Hi\n\nlate").tokens)
