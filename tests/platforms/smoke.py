"""Finback's main jobs on SmolLM2-135M, for an installed copy: smoke.py [JOB ...]

It needs nothing but that copy, so it serves a fresh wheel on any platform, emulated ones too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib import util
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

COMMAND = [sys.executable, "-m", "finback"]
MODEL = "smollm2-135m"
QUESTION = "What is the capital of France?"


def finback(*arguments):
    return subprocess.check_output([*COMMAND, *arguments], encoding="utf-8")


def check(answer):
    print(" ", answer.strip(), flush=True)
    assert "Paris" in answer


def run():
    facts = json.loads(finback("doctor", "--json"))
    print(f"  {facts['system']}, {facts['instruction_set']}", flush=True)
    check(finback("run", MODEL, QUESTION, "--max-tokens", "12"))


def batch():
    Path("prompts.txt").write_text(QUESTION, encoding="utf-16")
    flags = ["--prompts", "prompts.txt", "--results", "results.jsonl", "--max-tokens", "12"]
    finback("run", MODEL, *flags)
    check(json.loads(Path("results.jsonl").read_bytes())["text"])


def serve():
    def call(path, body=None):
        request = Request(url + path, body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
            return response.read().decode()

    command = [*COMMAND, "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            log = ""
            while not (ready := re.search(r"Serving .* on (\S+): ", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            url = ready[1]
            asked = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12}
            reply = json.loads(call("/v1/chat/completions", asked))
            check(reply["choices"][0]["message"]["content"])
            assert "<title>" in call("/")
            assert "<strong>" in call("/render", {"text": "**a**"})
        finally:
            server.terminate()


def build():
    finback("build", MODEL, "-o", "öut")
    check(finback("run", "öut", QUESTION, "--max-tokens", "12"))


JOBS = {job.__name__: job for job in (run, batch, serve, build)}

if __name__ == "__main__":
    assert "site-packages" in util.find_spec("finback").origin, "this is a checkout"
    assert not util.find_spec("torch"), "the base install has no torch"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.setdefault("FINBACK_HOME", str(Path(folder, "hôme")))
        for name in sys.argv[1:] or JOBS:
            print(name, flush=True)
            JOBS[name]()
