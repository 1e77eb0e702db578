"""Times one stream's step as its tree of draft tokens grows, and shows where the time goes."""

import argparse
import statistics
import time
from collections import defaultdict

from finback import LLM, machine
from finback.engine.batching import Span, assemble, sampler_input
from finback.engine.request import DraftTree, Request
from finback.runners.base import Runner, Sampling

ROWS, DEPTHS = (1, 2, 3, 4, 8, 16), (500, 8000)


def timed(runner: Runner, request: Request, rows: int) -> list[float]:
    """Returns the milliseconds in Python, the forward pass and the sampler, for a binary draft
    tree."""
    clock = [time.perf_counter()]
    tree = DraftTree(range(1, rows), [draft // 2 - 1 for draft in range(rows - 1)])
    batch = assemble([Span([5], request.computed, request.pages, 1, tree)])
    inputs = [sampler_input(request, tree.path(draft)) for draft in range(-1, len(tree))]
    for each, token, parent in zip(inputs[1:], tree.tokens, tree.parents, strict=True):
        each.parent, each.draft = parent + 1, token
    clock.append(time.perf_counter())
    runner.submit(batch)
    clock.append(time.perf_counter())
    runner.collect(runner.sample(inputs))
    clock.append(time.perf_counter())
    return [1e3 * (clock[i + 1] - clock[i]) for i in range(3)]


def at_depth(runner: Runner, depth: int) -> Request:
    """Returns a request whose KV pages are copies of its first, and cost as much to read as any."""
    request = Request([5] * (depth + 1), Sampling(0.6, top_p=0.95), max_tokens=99)
    request.pages.extend(range(depth // runner.page_size + 2))
    request.computed = depth
    runner.submit(batch := assemble([Span([5] * runner.page_size, 0, request.pages, 0)]))
    batch.copies = [(0, 0, page) for page in request.pages[1:]]
    runner.submit(batch)
    return request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="r1-1.5b")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    llm, times = LLM(arguments.model, load_format="dummy"), defaultdict(list)
    runner = llm.load().runner
    requests = {depth: at_depth(runner, depth) for depth in DEPTHS}
    for _ in range(arguments.rounds):
        for depth, request in requests.items():
            for rows in ROWS:
                times[depth, rows].append(timed(runner, request, rows))
    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {llm.plan.threads} threads\n")
    print(
        "| Depth | Rows | Batching, ms | Pass, ms | Sampler, ms | In single steps |\n"
        + "|---" * 6
        + "|"
    )
    for (depth, rows), turns in times.items():
        parts = " | ".join(f"{statistics.median(part):.2f}" for part in zip(*turns, strict=True))
        steps = statistics.median(
            sum(a) / sum(b) for a, b in zip(turns, times[depth, 1], strict=True)
        )
        print(f"| {depth:,} | {rows} | {parts} | {steps:.2f} |")


if __name__ == "__main__":
    main()
