"""Times GenAI's own int4 folder on both of Finback's runners and on onnxruntime-genai."""

import argparse
from functools import partial

from benchmarks.genai import GenAI, stock_folder
from benchmarks.random_model import random_model
from benchmarks.turns import ratio, spread, take_turns
from finback import LLM, machine
from finback.bench.speed import Workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    folder, threads = stock_folder(random_model("r1-1.5b")), machine.default_threads()
    engines = {GenAI.name: GenAI(folder, threads)}
    for runner in ("native", "onnxruntime"):
        engines[f"Finback, {runner}"] = Workloads(
            LLM(folder, runner=runner, threads=threads, method="none")
        )
    for engine in engines.values():
        engine.decode(0, 64)  # to warm up
    prefill = take_turns(
        "Prefill", {n: partial(e.prefill, 512) for n, e in engines.items()}, rounds
    )
    decode = take_turns("Decode", {n: partial(e.decode, 0, 64) for n, e in engines.items()}, rounds)
    print("| Tokens/s | Prefill 512 | Ratio | Decode | Ratio |\n|---|---|---|---|---|")
    for name in engines:
        cells = [
            f"{spread(rates[name])} | {ratio(rates[name], rates[GenAI.name]):.2f}x"
            for rates in (prefill, decode)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
