"""Whole replies of a reasoning model at default settings: Finback beside llama.cpp, in turns."""

import argparse
import json
import urllib.request
from collections.abc import Iterable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

from benchmarks.gguf_files import converted
from benchmarks.llama_cpp import LlamaCpp, settings_file
from benchmarks.llama_cpp_build import tool
from benchmarks.serve import Server, running
from benchmarks.turns import ratio, spread
from benchmarks.workspace import ROOT, say
from finback import LLM, SamplingParams, machine
from finback.bench.speed import memory_bandwidth
from finback.hub.locate import resolve

MODEL, QUANTIZATION = "smollm3-3b", "Q4_K_M"
MATHS, OTHER = "Maths", "Code and general"

# A model wrote these, before any was measured. Any first even number of them is half maths.
QUESTIONS = [
    (MATHS, "A tank fills at 12 litres a minute and leaks 3. How long does 180 litres take?"),
    (OTHER, "Write a Python function that counts the vowels in a string."),
    (MATHS, "A coat costs $80 after a discount of 20%. What did it cost before?"),
    (OTHER, "Why does bread go stale faster in the fridge than on the counter?"),
    (MATHS, "How many positive divisors does 360 have?"),
    (OTHER, "Write an SQL query for the three customers with the most orders."),
    (MATHS, "Two dice are thrown. What is the chance that their sum is 9 or more?"),
    (OTHER, "Should I take the train or drive for a weekend trip of 300 km? Be brief."),
]
TRIAL_QUESTION = "A recipe for 6 needs 450 g of flour and 3 eggs. How much is needed for 10?"
# llama-server's ways to draft without a second model: its usual one, and shorter ones for a CPU.
SPECULATION = [
    "--spec-type none",
    "--spec-default",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 "
    "--spec-ngram-mod-n-max 3",
]
_CONTEXT = 16384


class Schedule(NamedTuple):
    """Of one reply or several, from the first token on."""

    tokens: int
    steps: int
    seconds: float

    @classmethod
    def total(cls, works: Iterable["Schedule"]) -> "Schedule":
        return cls(*map(sum, zip(*works, strict=True)))

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def in_finback(llm: LLM, question: str, seed: int) -> Schedule:
    reply = llm.chat(question, SamplingParams(seed=seed))
    tokens, timings = len(reply.token_ids) - 1, reply.timings
    seconds = timings.total_time - timings.time_to_first_token
    return Schedule(tokens, tokens - timings.accepted_tokens, seconds)


def in_llama_cpp(url: str, prompt: list[int], **sampling: float) -> Schedule:
    request = urllib.request.Request(
        f"{url}/completion",
        json.dumps({"prompt": prompt, **sampling}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        timings = json.load(response)["timings"]
    tokens = timings["predicted_n"] - 1
    return Schedule(
        tokens, tokens - timings.get("draft_n_accepted", 0), timings["predicted_ms"] / 1e3
    )


def llama_server(file: Path, threads: int, settings: str) -> Server:
    flags = ["--threads", threads, "--parallel", 1, "--ctx-size", _CONTEXT, "--no-ui", "--offline"]
    return running(tool("llama-server"), "--model", file, *flags, *settings.split())


def fastest_settings(llm: LLM, file: Path, threads: int) -> str:
    """Sought once on each machine: the kernels first, and then drafting, in mid-thought."""
    saved = settings_file(MODEL, threads, "thought")
    if not saved.exists():
        llama = LlamaCpp(MODEL, {QUANTIZATION: file}, threads)
        llama.tune("Decode in a thought", methodcaller("decode", 768, 8))
        kernels = "--repack" if llama.settings.repack else "--no-repack"
        kernels += f" --flash-attn {'on' if llama.settings.flash else 'off'}"
        llama.close()
        begun = llm.chat(TRIAL_QUESTION, SamplingParams(seed=0, max_tokens=200)).token_ids
        prompt, rates = llm.prompter.prompt(TRIAL_QUESTION).tokens + begun, {}
        for settings in (f"{kernels} {drafting}" for drafting in SPECULATION):
            with llama_server(file, threads, settings) as url:
                rates[settings] = in_llama_cpp(url, prompt, temperature=0, n_predict=160).rate
            say(f"llama-server {settings}: {rates[settings]:.1f} tokens/s")
        saved.write_text(json.dumps(max(rates, key=rates.get)), encoding="utf-8")
    return json.loads(saved.read_bytes())


def print_table(kinds: list[str], ours: list[Schedule], theirs: list[Schedule]) -> None:
    print("| Questions | Engine | Tokens | Tokens/s | Tokens a step | Finback over it |")
    print("|---" * 6 + "|")
    for title in (MATHS, OTHER, "All"):
        mine, peers = (
            [work for kind, work in zip(kinds, works, strict=True) if title in (kind, "All")]
            for works in (ours, theirs)
        )
        lead = f"{ratio([w.rate for w in mine], [w.rate for w in peers]):.2f}x"
        for name, works, last in (("Finback", mine, ""), ("llama.cpp", peers, lead)):
            total = Schedule.total(works)
            figures = f"{total.tokens:,} | {total.rate:.1f} | {total.tokens / total.steps:.2f}"
            print(f"| {title} | {name} | {figures} | {last} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--questions", type=int, choices=[2, 4, 6, 8], default=8)
    parser.add_argument("--llama-settings", help="its flags, in place of a search for the fastest")
    arguments = parser.parse_args()
    ROOT.mkdir(parents=True, exist_ok=True)
    threads, questions = arguments.threads, QUESTIONS[: arguments.questions]
    llm = LLM(MODEL, threads=threads)
    file = converted(MODEL, resolve(MODEL).cached(None).root, QUANTIZATION)
    settings = arguments.llama_settings or fastest_settings(llm, file, threads)
    usual = llm.requests.sampling(SamplingParams())

    ours, theirs, bandwidths = [], [], []
    with llama_server(file, threads, settings) as url:
        peer = partial(in_llama_cpp, url, temperature=usual.temperature, top_p=usual.top_p)
        for seed, (_, question) in enumerate(questions):
            ours.append(in_finback(llm, question, seed))
            theirs.append(peer(llm.prompter.prompt(question).tokens, seed=seed))
            bandwidths.append(memory_bandwidth(threads) / 1e9)
            say(f"Question {seed + 1}: Finback {ours[-1]}, llama.cpp {theirs[-1]}")
    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads")
    print(f"Memory bandwidth in GB/s: {spread(bandwidths)}\n")
    print_table([kind for kind, _ in questions], ours, theirs)
    print(f"\nllama-server ran {QUANTIZATION} with `{settings}`")


if __name__ == "__main__":
    main()
