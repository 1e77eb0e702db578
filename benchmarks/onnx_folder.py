"""The stock builder's int4 folder on both of Finback's runners, beside onnxruntime-genai."""

import argparse
import statistics
from collections import defaultdict

from benchmarks.genai import GenAI, stock_folder
from benchmarks.random_model import random_model
from benchmarks.turns import spread
from finback import LLM, machine
from finback.measure.speed import Workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    folder, threads = stock_folder(random_model("r1-1.5b")), machine.default_threads()
    engines = {GenAI.name: GenAI(folder, threads)}
    for runner in ("native", "onnxruntime"):
        engines[f"Finback, {runner}"] = Workloads(
            LLM(folder, runner=runner, threads=threads, method="none")
        )
    prefill, decode = defaultdict(list), defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        for name, engine in engines.items():
            engine.decode(0, 64)  # to warm up
            prefill[name].append(engine.prefill(512))
            decode[name].append(engine.decode(0, 64))
    print("| Tokens/s | Prefill 512 | Ratio | Decode | Ratio |\n|---|---|---|---|---|")
    for name in engines:
        cells = [
            f"{spread(rates[name])} | "
            f"{statistics.median(rates[name]) / statistics.median(rates[GenAI.name]):.2f}x"
            for rates in (prefill, decode)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
