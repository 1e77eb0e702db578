"""What a draft head gains over n-grams alone: tokens a step, and speed in short turns."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.head_prompts import TASKS, UNGUESSABLE
from benchmarks.thought import MATHS, OTHER
from benchmarks.workspace import say
from finback import LLM, SamplingParams, machine
from finback.engine.request import Request
from finback.engine.speculation.cost_model import CostModel
from finback.engine.speculation.head_tree import PassCosts
from finback.runners.base import Batch, SamplerOutput
from finback.training.recording import Recording, record

_TURN_TOKENS = 16  # of each stream
_PASS_SHARE = 0.01  # in a replay, a head's pass is taken to cost this share of a step


def request_of(llm: LLM, task: str, index: int, tokens: int) -> Request:
    """Returns a request at the model's defaults, which learns no n-grams from other replies."""
    prompt = TASKS[task][index % len(TASKS[task])]
    params = SamplingParams(seed=index, max_tokens=tokens, reserve_answer=False)
    if task == UNGUESSABLE:
        params = replace(params, temperature=5, top_p=1, ignore_eos=True)
    [request] = llm.requests.generation(llm.chat_prompt(prompt, params), params).requests
    return request


class Stepper:
    """Steps an engine from this thread, so that engines can take turns in mid-reply."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.engine, self.requests = llm, llm.load(), []
        self.tokens = self.steps = self.seconds = self.drafting = 0
        drafter = self.engine.speculator.drafter
        drafter._learns, propose_all = False, drafter.propose_all

        def timed(*arguments):
            began = time.perf_counter()
            proposals = propose_all(*arguments)
            self.drafting += time.perf_counter() - began
            return proposals

        drafter.propose_all = timed

    def start(self, requests: list[Request]) -> None:
        """Runs the prompts, which are not timed."""
        self.requests, drafting = requests, self.drafting
        self.engine.scheduler.waiting.extend(requests)
        while not all(request.generated for request in requests):
            self.engine._step()
        self.drafting = drafting

    def run(self, tokens: int) -> None:
        """Decodes until the replies have `tokens` tokens together, or end."""
        before, began = self._generated(), time.perf_counter()
        while self.engine.scheduler.busy and self._generated() < tokens:
            self.steps += len(self.engine.scheduler.running)
            self.engine._step()
        self.seconds += time.perf_counter() - began
        self.tokens += self._generated() - before

    def take_totals(self) -> tuple[float, float, float]:
        """Returns tokens a second, tokens a step and drafting's share of the time, and resets."""
        totals = self.tokens / self.seconds, self.tokens / self.steps, self.drafting / self.seconds
        self.tokens = self.steps = self.seconds = self.drafting = 0
        return totals

    def _generated(self) -> int:
        return sum(request.generated for request in self.requests)


def race(steppers: Sequence[Stepper], asked: Sequence[tuple[str, int]], tokens: int) -> None:
    """Has each engine write the same replies, a few tokens at a time, in a rotating order."""
    for each in steppers:
        each.start([request_of(each.llm, task, index, tokens) for task, index in asked])
    goal, order = 0, list(steppers)
    while any(each.engine.scheduler.busy for each in order):
        goal, order = goal + _TURN_TOKENS * len(asked), [*order[1:], order[0]]
        for each in order:
            each.run(goal)
    replies = [[request.tokens for request in each.requests] for each in steppers]
    assert all(own == replies[0] for own in replies)


def print_speeds(model: str, head: dict, arguments: argparse.Namespace) -> None:
    methods = [head, {"method": "ngram"}, *[{"method": "ngram"}] * arguments.control]
    steppers = [Stepper(LLM(model, **options)) for options in methods]
    race(steppers, [(OTHER, 100)], 64)  # the cost models learn this machine
    for each in steppers:
        each.take_totals()
    print(
        "| Task | N-grams, tokens/s | With the head | Gain | Tokens a step | Drafting | Control |"
    )
    print("|---" * 7 + "|")
    runs = {t: [[(t, i)] for i in range(arguments.questions)] for t in arguments.tasks}
    if arguments.streams:
        mixed = [((MATHS, OTHER)[i % 2], i // 2) for i in range(arguments.streams)]
        runs[f"{arguments.streams} streams"] = [mixed]
    for title, batches in runs.items():
        for asked in batches:
            race(steppers, asked, arguments.max_tokens)
        (rate, per_step, share), (plain, plain_per_step, _), *control = (
            each.take_totals() for each in steppers
        )
        repeat = f"{control[0][0] / plain:.2f}x" if control else ""
        print(
            f"| {title} | {plain:.1f} | {rate:.1f} | {rate / plain:.2f}x | {plain_per_step:.2f} to "
            f"{per_step:.2f} | {share:.1%} | {repeat} |",
            flush=True,
        )


class _FixedCosts(CostModel):
    def break_even(self, rows: int, max_drafts: int) -> list[float]:
        return [0.0] * max_drafts

    def choose(self, proposals: Sequence[Sequence], rows: int, room: int) -> list[int]:
        return [len(drafts) for drafts in proposals]


class _FixedPassCosts(PassCosts):
    def share(self, requests: int, step_seconds: float) -> float:
        return _PASS_SHARE


def replay(stepper: Stepper, request: Request, reply: Recording) -> None:
    """Drafts for a recorded reply. The text does not depend on the drafts, so the model's passes
    can be replaced by the states and tokens that they gave."""
    runner, first = stepper.engine.runner, request.prompt_length - 1

    def submit(batch: Batch) -> None:
        if runner._states:
            rows = (batch.positions[batch.logit_rows] - first).clip(max=len(reply.states) - 1)
            runner._states.values[: len(rows)] = reply.states[rows]
            runner._states.logit_rows = batch.logit_rows

    tokens = [*reply.tokens.tolist(), *[0] * 64]
    runner.submit = submit
    runner.sample = lambda inputs: [SamplerOutput(tokens[each.position - first]) for each in inputs]
    request.guide = None
    stepper.start([request])
    stepper.run(len(reply.states) + 1)


def print_tokens_a_step(model: str, head: dict, asked: list, replies: list, tokens: int) -> None:
    print(f"| Drafter | Drafts | {MATHS} | {OTHER} |\n|---|---|---|---|")
    for name, options in (("N-grams", {"method": "ngram"}), ("With the head", head)):
        for drafts in (3, 7, 15):
            with LLM(model, num_speculative_tokens=drafts, **options) as llm:
                stepper, rates = Stepper(llm), []
                stepper.engine.speculator._costs = _FixedCosts()
                stepper.engine.speculator.drafter._costs = _FixedPassCosts()
                for task in (MATHS, OTHER):
                    for reply in (each for each in replies if asked[each.index][0] == task):
                        replay(stepper, request_of(llm, *asked[reply.index], tokens), reply)
                    rates.append(f"{stepper.take_totals()[1]:.2f}")
            print(f"| {name} | {drafts} | {' | '.join(rates)} |", flush=True)


def recorded(model: str, taps: Sequence[int], asked: list, tokens: int) -> list[Recording]:
    with LLM(model, lazy=True, method="none") as llm:
        requests = ((i, request_of(llm, *own, tokens)) for i, own in enumerate(asked))
        replies = list(filter(None, record(llm, taps, requests)))
    say(f"Recorded {sum(len(reply.states) for reply in replies):,} tokens")
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "speed"], help="steps takes a trained head only")
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--head", help="as for --draft-model; default: the model's trained head")
    parser.add_argument("--questions", type=int, default=8, help="of each task")
    parser.add_argument("--max-tokens", type=int, default=768)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=[MATHS, OTHER])
    parser.add_argument("--streams", type=int, default=0, help="also time so many at once")
    parser.add_argument("--control", action="store_true", help="time n-grams a second time")
    arguments = parser.parse_args()
    model, head = arguments.model, {"method": "head", "draft_model": arguments.head}
    plan = LLM(model, lazy=True, **head).plan
    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {plan.threads} threads\n")
    if arguments.what == "speed":
        print_speeds(model, head, arguments)
        return
    asked = [(task, index) for task in (MATHS, OTHER) for index in range(arguments.questions)]
    replies = recorded(model, plan.head.taps, asked, arguments.max_tokens)
    print_tokens_a_step(model, head, asked, replies, arguments.max_tokens)


if __name__ == "__main__":
    main()
