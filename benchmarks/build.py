"""Compares `finback build` with GenAI's builder: time, memory, size, and speed in stock GenAI."""

import argparse
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.genai import BUILDER, GenAI
from benchmarks.random_model import random_model
from benchmarks.turns import take_turns
from benchmarks.workspace import ROOT, peak_memory, say
from finback import machine
from finback.files.storage import format_size

TARGET = ["-p", "int4", "-e", "cpu"]


def timed(name: str, folder: Path, module: str, *arguments: object) -> Path:
    say(f"Building: {name}")
    start = time.perf_counter()
    peak = peak_memory(module, *arguments, "-o", folder, *TARGET)
    seconds, size = time.perf_counter() - start, sum(f.stat().st_size for f in folder.iterdir())
    print(f"| {name} | {seconds:.0f} s | {format_size(peak)} | {format_size(size)} |", flush=True)
    return folder


def print_speeds(folders: dict[str, Path], rounds: int) -> None:
    engines = {name: GenAI(folder, machine.default_threads()) for name, folder in folders.items()}
    prefill = take_turns(
        "Prefill", {n: partial(e.prefill, 256) for n, e in engines.items()}, rounds
    )
    decode = take_turns("Decode", {n: partial(e.decode, 0, 32) for n, e in engines.items()}, rounds)
    print("\n| In stock GenAI, tokens/s | Prefill 256 | Decode |\n|---|---|---|")
    for name in engines:
        print(f"| {name} | {median(prefill[name]):.1f} | {median(decode[name]):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gptq", action="store_true", help="time gptq too, which takes minutes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = random_model("r1-1.5b")
    print("| int4 for a CPU | Time | Peak memory | Folder |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        os.environ["FINBACK_HOME"], out = scratch, Path(scratch)
        ours = ["finback", "build", model]
        folders = {
            "Stock builder": (BUILDER, "-i", model, "-c", out / "cache"),
            "Finback": ours,
            "Finback, rtn": (*ours, "--quantizer", "rtn"),
        }
        built = {name: timed(name, out / name, *command) for name, command in folders.items()}
        larger = ["finback", "build", "r1-7b", "--load-format", "dummy"]
        shutil.rmtree(timed("Finback, the 7B's shapes", out / "7b", *larger))
        if arguments.gptq:
            timed("Finback, gptq", out / "gptq", *ours, "--quantizer", "gptq")
        print_speeds(built, arguments.rounds)


if __name__ == "__main__":
    main()
