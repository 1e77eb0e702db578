"""Measures start-up, memory, overheads and speed on a busy machine, for `make bench`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.genai import first_token_command, stock_folder
from benchmarks.turns import ratio, spread, take_turns
from benchmarks.workspace import ROOT, peak_memory, run
from finback import LLM, SamplingParams
from finback.bench.speed import Workloads
from finback.files.storage import format_size

STORY_TOKENS = 128
_STORY = SamplingParams(temperature=0.6, top_p=0.95, max_tokens=STORY_TOKENS, ignore_eos=True)


def tell_a_story(llm: LLM) -> float:
    """Returns the tokens per second that the reader of a stream sees."""
    stream = llm.stream("Tell me a long story.", _STORY)
    next(stream)
    start = time.perf_counter()
    for _ in stream:
        pass
    return (STORY_TOKENS - 1) / (time.perf_counter() - start)


def report(model: Path, tiny: str, threads: int, rounds: int) -> None:
    print("\n| | |\n|---|---|")
    _start_and_memory(model, threads, rounds // 2 | 1)
    _outside_the_core(tiny, threads, rounds)
    _steps(model, threads, rounds)


def _row(title: str, figure: str) -> None:
    print(f"| {title} | {figure} |", flush=True)


def _seconds_to_output(command: list[object]) -> float:
    start, words = time.perf_counter(), list(map(str, command))
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        said, seconds = process.stdout.read(1), time.perf_counter() - start
        process.stdout.read()
    if process.returncode or not said:
        sys.exit(f"{' '.join(words)} failed")
    return seconds


def _start_and_memory(model: Path, threads: int, rounds: int) -> None:
    # As when it is installed, the source is not compiled again on every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(ROOT / "bytecode")
    ours = ["finback", "run", model, "Hello", "--threads", threads, "--max-tokens"]
    commands = {"Finback": [sys.executable, "-m", *ours, 1, "--think", "off"]}
    commands["GenAI"] = first_token_command(stock_folder(model), threads)
    for command in commands.values():
        run(*command)
    runs = {name: partial(_seconds_to_output, command) for name, command in commands.items()}
    mine, theirs = take_turns("Seconds to the first token", runs, rounds).values()
    beside = f"{ratio(mine, theirs):.2f} of onnxruntime-genai's {spread(theirs, 2)}"
    _row("Command to first token, in seconds", f"{spread(mine, 2)}: {beside}")
    peak = peak_memory(*ours, 512, "--ignore-eos", "--method", "none")
    _row("Peak memory after 512 tokens", format_size(peak))


def _outside_the_core(model: str, threads: int, rounds: int) -> None:
    inside: list[float] = []

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: object) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            inside.append(time.perf_counter() - start)
            return result

        return wrapped

    with LLM(model, threads=threads, method="none") as llm:
        runner = llm.load().runner
        runner._program.plan = SimpleNamespace(run=timed(runner._program.plan.run))
        runner._sampler._inner = SimpleNamespace(sample=timed(runner._sampler._inner.sample))
        shares = []
        for _ in range(rounds):
            seconds = (STORY_TOKENS - 1) / tell_a_story(llm)
            shares.append(100 * (1 - sum(inside[-2 * (STORY_TOKENS - 1) :]) / seconds))
    _row(f"Time outside the native calls on {model}, in percent", spread(shares))


def _steps(model: Path, threads: int, rounds: int) -> None:
    def beside_a_neighbour(work: Workloads) -> float:
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as neighbour:
            try:
                return work.decode(0, 16)
            finally:
                neighbour.kill()

    usual, crowded = (
        Workloads(LLM(model, threads=n, method="none")) for n in (threads, 4 * threads)
    )
    runs = {
        "one": partial(usual.decode, 0, 16),
        "four": partial(usual.streams, 4, 16),
        "neighbour": partial(beside_a_neighbour, usual),
        "crowded": partial(crowded.decode, 0, 16),
    }
    usual.decode(0, 2), crowded.decode(0, 2)
    one, four, neighbour, crowd = take_turns("Tokens/s", runs, rounds).values()
    _row("A step of 4 rows, in single steps", f"{4 * ratio(one, four):.2f}")
    _row("Decode beside one busy process, of its usual speed", f"{ratio(neighbour, one):.0%}")
    _row(f"Decode on {4 * threads} threads, of its usual speed", f"{ratio(crowd, one):.0%}")
