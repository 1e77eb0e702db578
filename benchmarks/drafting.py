"""What drafting gains on real weights: SmolLM2-360M at temperature 0.6, one stream."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.drafting_prompts import FREE_WRITING, REWRITING
from benchmarks.turns import spread
from benchmarks.workspace import say
from finback import LLM, SamplingParams, machine

METHODS = {
    "none": {"method": "none"},
    "ngram": {"method": "ngram"},
    "draft": {"draft_model": "smollm2-135m"},
}


def measure(
    engines: dict[str, LLM], prompts: list[str], turn: int, tokens: int
) -> dict[str, list[float]]:
    """For each method: tokens after the first, their seconds, drafts, and those accepted."""
    totals = {name: [0.0] * 4 for name in engines}
    for index, prompt in enumerate(prompts):
        params = SamplingParams(
            temperature=0.6,
            top_p=0.95,
            seed=1000 * turn + index,
            max_tokens=tokens,
            cache_salt=f"{turn} {prompt}",
        )
        replies = {name: llm.chat(prompt, params) for name, llm in engines.items()}
        for name, reply in replies.items():
            assert reply.token_ids == replies["none"].token_ids
            timings = reply.timings
            seconds = timings.total_time - timings.time_to_first_token
            own = (
                len(reply.token_ids) - 1,
                seconds,
                timings.drafted_tokens,
                timings.accepted_tokens,
            )
            totals[name] = [total + more for total, more in zip(totals[name], own, strict=True)]
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl, for a row of reasoning")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument(
        "--methods", nargs="+", choices=["ngram", "draft"], default=["ngram", "draft"]
    )
    arguments = parser.parse_args()
    tasks = {"Rewriting": REWRITING, "Free writing": FREE_WRITING}
    if arguments.gsm8k:
        lines = arguments.gsm8k.read_text(encoding="utf-8").splitlines()[:5]
        tasks["GSM8K"] = [f"{json.loads(line)['question']} Think step by step." for line in lines]
    engines = {name: LLM("smollm2-360m", **METHODS[name]) for name in ("none", *arguments.methods)}
    measure(engines, FREE_WRITING[:1], -1, 16)

    turns = defaultdict(list)
    for turn in range(arguments.rounds):
        for task, prompts in tasks.items():
            turns[task].append(totals := measure(engines, prompts, turn, arguments.max_tokens))
            say(
                f"Turn {turn + 1}, {task}: "
                + ", ".join(f"{n} {t[0] / t[1]:.1f}" for n, t in totals.items())
            )

    threads = engines["none"].plan.threads
    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads\n")
    print("| Task | Method | Decode, tokens/s | Gain | Drafts accepted |\n|---|---|---|---|---|")
    for task, results in turns.items():
        for name in engines:
            own = [totals[name] for totals in results]
            gain = statistics.median(totals["none"][1] / totals[name][1] for totals in results)
            drafted, accepted = (sum(each[column] for each in own) for column in (2, 3))
            share = f"{accepted / drafted:.0%}" if drafted else ""
            speeds = spread([tokens / seconds for tokens, seconds, *_ in own])
            print(f"| {task} | {name} | {speeds} | {gain:.2f}x | {share} |")


if __name__ == "__main__":
    main()
