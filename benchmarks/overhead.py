"""Measures the engine's Python time for each token, on a runner that computes nothing.

That time caps a GPU's throughput. Each stream replays a part of the drafting corpus as its thought
or its answer, so the tokenizer, the parser, the loop check and the events all do their real work.
Only the model's tokenizer and config are read.
"""

import argparse
import gc
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.turns import spread
from finback import LLM, SamplingParams, machine
from finback.engine.engine import Engine
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.generation.inbox import EventInbox
from finback.loading.drafting import exchanges
from finback.runners.base import Batch, SamplerInput, SamplerOutput

PAGE, STEPS = 32, 256
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}


class IdleRunner:
    """Samples the tokens of a given text, and notes the engine thread's CPU time at each step."""

    overlaps = True

    def __init__(self, text: Sequence[int], streams: int) -> None:
        self.clock: list[float] = []
        self.done = threading.Event()
        self._outputs, self._streams = [SamplerOutput(token) for token in text], streams

    def submit(self, batch: Batch) -> None:
        if len(batch.tokens) == len(batch.logit_rows) == self._streams:  # all are decoding
            self.clock.append(time.thread_time())
        if len(self.clock) > STEPS:
            self.done.set()

    def sample(self, inputs: Sequence[SamplerInput]) -> list[SamplerOutput]:
        outputs, length = self._outputs, len(self._outputs)
        return [outputs[(each.sampling.seed + each.position) % length] for each in inputs]

    def collect(self, handle: list[SamplerOutput]) -> list[SamplerOutput]:
        return handle

    def close(self) -> None:
        pass


def microseconds(llm: LLM, streams: int, depth: int, params: SamplingParams) -> float:
    """Returns the engine's CPU time for each token, while all the streams decode."""
    tokenizer = llm.tokenizer
    replies = tokenizer.encode("".join(reply for _, reply in exchanges(tokenizer)))
    text = [token for token in replies if token not in tokenizer.marker_texts]
    prompt = llm.prompter.prompt(tokenizer.decode(text[:depth]), params)
    if params.think != "off":  # the thought is open from the first token
        prompt = replace(prompt, must_think=True)
    generations = [
        llm.requests.generation(prompt, replace(params, seed=len(text) // streams * stream))
        for stream in range(streams)
    ]
    for generation in generations:
        generation.listen(EventInbox().put)
    pages = streams * (len(prompt.tokens) + 4 * STEPS) // PAGE
    runner = IdleRunner(text, streams)
    engine = Engine(runner, Scheduler(PagePool(pages, PAGE, pages), 8192, streams))
    gc.collect()  # the last round's garbage
    engine.submit(generation.requests[0] for generation in generations)
    assert runner.done.wait(60), engine.failure
    engine.close()
    thinks = statistics.mean(generation.usage.reasoning_tokens for generation in generations)
    assert (thinks > 0.9 * STEPS) == (params.think != "off")
    return (runner.clock[STEPS] - runner.clock[0]) / STEPS / streams * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    llm = LLM(arguments.model, lazy=True)
    print(f"{machine.cpu_name()}, {arguments.streams} streams, microseconds of Python a token\n")
    print("| Text | Prompt tokens | No penalties | Penalties |\n" + "|---" * 4 + "|")
    for kind, think in (("Thought", "show"), ("Answer", "off")):
        for depth in (100, 8000):
            cases = [SamplingParams(think=think, **more) for more in ({}, PENALTIES)]
            rounds = [
                [microseconds(llm, arguments.streams, depth, params) for params in cases]
                for _ in range(arguments.rounds)
            ]
            cells = " | ".join(spread(list(times)) for times in zip(*rounds, strict=True))
            print(f"| {kind} | {depth:,} | {cells} |")


if __name__ == "__main__":
    main()
