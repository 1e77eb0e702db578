"""Compares start-up time to the first token and peak memory with llama-server, on one GGUF file."""

import argparse
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.llama_cpp_build import tool
from benchmarks.thought import in_llama_cpp, served
from benchmarks.turns import spread
from benchmarks.workspace import peak_memory
from finback import LLM, SamplingParams, machine

QUESTION = "Is 221 prime?"


def in_finback(file: Path, flags: list[str]) -> tuple[float, int]:
    began = time.perf_counter()
    peak = peak_memory(
        "finback", "run", file, QUESTION, "--max-tokens", 1, "--think", "off", *flags
    )
    return time.perf_counter() - began, peak


def in_server(file: Path, prompt: list[int], settings: str) -> tuple[float, int]:
    began = time.perf_counter()
    with served(tool("llama-server"), file, machine.default_threads(), settings) as url:
        in_llama_cpp(url, prompt, n_predict=1)
        seconds, [server] = time.perf_counter() - began, psutil.Process().children()
        return seconds, server.memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--system", help="in place of the template's own")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    file, system = arguments.file, arguments.system
    chat = [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": QUESTION}
    ]
    prompt = LLM(file, lazy=True).prompter.prompt(chat, SamplingParams(think="off")).tokens
    engines = {"Finback": partial(in_finback, file, ["--system", system] * bool(system))}
    for flags in ("--repack", "--no-repack"):  # a short context, since its cache is allocated whole
        engines[f"llama-server {flags}"] = partial(
            in_server, file, prompt, f"{flags} --no-warmup --ctx-size 1024"
        )
    turns = [[run() for run in engines.values()] for _ in range(arguments.rounds)]
    print(f"A prompt of {len(prompt)} tokens\n\n| | First token, s | Memory, GB |\n|---|---|---|")
    for name, results in zip(engines, zip(*turns, strict=True), strict=True):
        seconds, sizes = zip(*results, strict=True)
        print(f"| {name} | {spread(seconds, 2)} | {max(sizes) / 1e9:.2f} |")


if __name__ == "__main__":
    main()
