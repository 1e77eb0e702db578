"""`make bench`: Finback, llama.cpp and onnxruntime-genai on the same shapes, taking turns."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from operator import methodcaller
from pathlib import Path

from benchmarks.genai import GenAI, stock_folder
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.random_model import random_model
from benchmarks.workspace import ROOT, peak_memory, say
from finback import LLM, machine
from finback.measure.speed import Workloads, memory_bandwidth
from finback.storage import format_size

TOKENS = 64
WORK = {
    "Prefill 512": methodcaller("prefill", 512),
    "Decode": methodcaller("decode", 0, TOKENS),
    "Decode at depth 4,096": methodcaller("decode", 4096, TOKENS),
}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def print_memory(model: Path) -> None:
    start = time.perf_counter()
    converting = peak_memory("finback", "run", model, "Hello", "--max-tokens", 1)
    seconds = time.perf_counter() - start
    turns = "Is 221 prime?\nAnd 223?\nWhy?\n"
    chatting = peak_memory("finback", "chat", model, "--max-tokens", 128, stdin=turns)
    print(f"First start, with conversion: {seconds:.0f} s, peak {format_size(converting)}")
    print(f"A chat of three turns of 128 tokens: peak {format_size(chatting)}\n")


def print_speed(model: Path, threads: int, rounds: int) -> None:
    llama = LlamaCpp(model, threads)
    genai = GenAI(stock_folder(model), threads)
    ours = Workloads(LLM(model, threads=threads, method="none"))
    engines = {llama.name: llama, "Finback": ours, genai.name: genai}
    rates, bandwidths = defaultdict(list), []
    for row, work in WORK.items():
        work(ours), work(genai)  # to fill the context
        for turn in range(rounds):
            for name, engine in engines.items():
                if engine is not llama:  # llama-bench warms up before every run, and so do these
                    engine.decode(0, TOKENS)
                rates[row, name].append(work(engine))
            bandwidths.append(memory_bandwidth(threads) / 1e9)
            say(f"{row}, turn {turn + 1}: {[round(rates[row, n][-1], 1) for n in engines]}")

    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads")
    print(f"Memory bandwidth in GB/s: {spread(bandwidths)}\n")
    print(f"| Tokens/s | Finback | {llama.name} | {genai.name} | Over the faster peer |")
    print("|---" * 5 + "|")
    for row in WORK:
        columns = [rates[row, name] for name in ("Finback", llama.name, genai.name)]
        mine, *peers = map(statistics.median, columns)
        print(f"| {row} | {' | '.join(map(spread, columns))} | {mine / max(peers):.2f}x |")
    print("\nllama.cpp ran with", "; ".join(f"`{s}` for {r}" for r, s in llama.settings.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="r1-1.5b", help="the short name whose shapes to run")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = random_model(arguments.model)
    with tempfile.TemporaryDirectory(dir=ROOT) as home:
        os.environ["FINBACK_HOME"] = home
        print_memory(model)
        print_speed(model, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
