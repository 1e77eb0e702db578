"""Times a few layers of an MoE model against llama.cpp, at real width with random weights."""

import argparse
import os
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.llama_cpp_build import tool
from benchmarks.slice_gguf import write_gguf
from benchmarks.turns import ratio, spread, take_turns
from benchmarks.workspace import ROOT, made, run
from finback import LLM, SamplingParams, machine
from finback.bench.speed import Workloads, memory_bandwidth
from finback.hub.catalog import CATALOG, Markers
from finback.models.llama import Llama

TOKENS = 64
ROWS = {
    "decode": ("Decode", methodcaller("decode", 0, TOKENS)),
    "depth": ("Decode at depth 512", methodcaller("decode", 512, TOKENS)),
    "prefill": ("Prefill 256", methodcaller("prefill", 256)),
}


class Slice(NamedTuple):
    model: str
    changes: dict[str, Any]  # to its config
    precision: str | None
    quantizations: tuple[str, ...]  # of which llama.cpp takes its fastest


_R1 = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
SLICES = {
    "r1-0528": Slice("r1-0528", _R1 | {"quantization_config": None}, "int4", ("Q4_0",)),
    "qwen3-30b-a3b": Slice("qwen3-30b-a3b", {"num_hidden_layers": 4}, "int4", ("Q4_0", "Q4_K")),
    # As both engines run it by default: MXFP4 experts, and all else in 8 bits.
    "gpt-oss-20b": Slice("gpt-oss-20b", {"num_hidden_layers": 2}, None, ("MXFP4",)),
    # Its rows are no multiple of 256, so it has no Q4_K.
    "gpt-oss-20b-int4": Slice("gpt-oss-20b", {"num_hidden_layers": 2}, "int4", ("Q4_0",)),
}


class Sampled(Workloads):
    """Workloads that sample from the whole vocabulary, to match the random tokens fed to llama.cpp.

    Greedy decoding of random weights soon repeats a token, whose experts would stay in the CPU's
    cache.
    """

    def __init__(self, llm: LLM) -> None:
        super().__init__(llm)
        self.llm, self.random = llm, np.random.default_rng(1)
        self.context = self.random.integers(llm.config.vocab_size, size=1024).tolist()

    def decode(self, depth: int, count: int) -> float:
        seed = int(self.random.integers(1 << 30))
        params = SamplingParams(max_tokens=count + 1, temperature=2, seed=seed, ignore_eos=True)
        [reply] = self.llm.generate([self.context[: max(depth, 1)]], params)
        return reply.timings.tokens_per_second


def open_slice(own: Slice, threads: int) -> LLM:
    name, whole = f"{own.model}-slice", CATALOG[own.model]
    # A small output layer, which in a slice would otherwise be half of what a token reads.
    config = whole.config | own.changes | {"vocab_size": 4096}
    CATALOG[name] = replace(whole, repo=name, config=config, markers=Markers(0, 1, 2, 3, 4, 5))
    return LLM(name, load_format="dummy", precision=own.precision, device="cpu", threads=threads)


def gguf_file(name: str, config: Llama, quantization: str) -> Path:
    def make(folder: Path) -> None:
        file = folder / "model.gguf"
        if quantization == "Q4_K":  # which the gguf package cannot write
            source = gguf_file(name, config, "Q4_0")
            run(tool("llama-quantize"), "--allow-requantize", "--pure", source, file, "Q4_K_S")
        elif quantization == "MXFP4":
            write_gguf(config, file, Type.Q8_0, Type.MXFP4)
        else:
            write_gguf(config, file, Type.Q4_0, Type.Q4_0)

    return made(f"{name}-gguf-{quantization}", make) / "model.gguf"


def compare(own: Slice, rows: list[str], threads: int, rounds: int) -> None:
    llm, name = open_slice(own, threads), f"{own.model}-slice"
    files = {each: gguf_file(name, llm.config, each) for each in own.quantizations}
    ours, theirs, lines = Sampled(llm), LlamaCpp(name, files, threads), []
    for row, work in map(ROWS.get, rows):
        theirs.tune(row, work)
        work(ours), work(theirs)  # to warm up
        runs = {"Finback": partial(work, ours), theirs.name: partial(work, theirs)}
        runs["GB/s"] = lambda: memory_bandwidth(threads) / 1e9
        mine, other, bandwidths = take_turns(row, runs, rounds).values()
        share = ""
        if row.startswith("Decode"):
            read = llm.plan.size.read_per_token(512 * ("depth" in row) + TOKENS // 2) / 1e9
            share = f"{read * ratio(mine, bandwidths):.0%} of {spread(bandwidths)} GB/s"
        cells = row, spread(mine), spread(other), f"{ratio(mine, other):.2f}x", share
        lines.append(f"| {' | '.join(cells)} | {theirs.settings} |")

    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads, drafting off\n")
    print(
        f"| Tokens/s | Finback, {llm.plan.precision} | llama.cpp | Ratio | Bandwidth | Its best |"
    )
    print("|---" * 6 + "|", *lines, sep="\n")
    print(f"\nA token reads {llm.plan.size.read_per_token(TOKENS // 2) / 1e9:.3f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slice", nargs="?", choices=SLICES, default="r1-0528")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["FINBACK_HOME"] = str(ROOT / "slices")  # so that each is packed once
    compare(SLICES[arguments.slice], arguments.only, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
