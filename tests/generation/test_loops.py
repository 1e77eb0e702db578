"""The loop detector catches loops, and ignores text that rightly repeats."""

import json
import random

import numpy as np
import pytest
from support import shared

from finback import LLM, SamplingParams
from finback.generation.loops import LoopDetector


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return LLM(smollm, lazy=True).tokenizer


def fires_after(tokenizer, tokens):
    watch = LoopDetector(tokenizer.decode)
    return next((count for count, token in enumerate(tokens, 1) if watch.feed(token)), None)


def test_repeats_of_1_to_300_tokens_are_caught_within_five_turns(tokenizer):
    lead = tokenizer.encode("Wait maybe the total is wrong so ")[:-1]
    text = lead + tokenizer.encode(shared.gsm8k())
    for period in range(1, 301):
        before = tokenizer.encode("First, 12 + 30 = 42.\n")
        needed = fires_after(tokenizer, before + text[:period] * 9) - len(before)
        assert 4 * period < needed <= 5 * period


@pytest.mark.parametrize("turn", ["0", " 1,", "-", "\n", r" \frac{1}{2} \times", " red,"])
def test_a_short_run_of_digits_or_items_is_honest_until_it_is_long(tokenizer, turn):
    tokens = tokenizer.encode(turn)
    assert 400 < fires_after(tokenizer, tokens * 500) < 420


def test_it_finds_the_period_that_comparing_every_one_does():
    """Ids whose bytes recur at other alignments, in loops that begin, nest and break off."""
    noise, ids, tokens = random.Random(0), [0, 1, 256, 257, 65536, 65793], []
    while len(tokens) < 12_000:
        turn = noise.choices(ids, k=noise.choice([1, 2, 3, 7, 40, 512, 513]))
        tokens += (turn * noise.choice([1, 4, 5, 6]))[noise.randrange(2) :]
    detector, runs, periods = LoopDetector(str), np.zeros(512, int), []
    padded = np.array([-1] * 512 + tokens)
    for index, token in enumerate(tokens):
        runs = (runs + 1) * (padded[index : index + 512][::-1] == token)
        looping = np.flatnonzero(runs >= 4 * np.arange(1, 513))
        periods.append(int(looping[0]) + 1 if len(looping) else 0)
    assert [detector._period(token) for token in tokens] == periods
    assert {1, 7, 40, 512} <= set(periods)


def test_it_fires_on_no_gsm8k_solution(tokenizer):
    solutions = [
        json.loads(line)["answer"] for line in shared.text("gsm8k/train-1000.jsonl").splitlines()
    ]
    assert len(solutions) == 1000
    assert [s for s in solutions if fires_after(tokenizer, tokenizer.encode(s))] == []


def test_it_leaves_tables_and_lists_alone(tokenizer):
    numbers = range(1, 31)
    for text in (
        "\n".join(f"{a} times {b} is {a * b}." for a in numbers for b in numbers),
        "\n".join(["|---" * 30, *("".join(f"| {a * b} " for b in numbers) for a in numbers)]),
        "\n".join(f"{n}. Check whether {n} divides 221: no." for n in range(2, 200)),
        r"\begin{pmatrix}" + r"0 & 0 & 0 & 0 & 0 & 0 \\ " * 6 + r"\end{pmatrix}",
    ):
        assert fires_after(tokenizer, tokenizer.encode(text)) is None


@pytest.mark.parametrize(
    ("words", "options", "ended"),
    [(20, {}, True), (20, {"max_tokens": 2500}, False), (3, {}, False)],
)
def test_an_answer_without_a_limit_is_ended_after_pages_of_repeats(script, words, options, ended):
    folder = script(["Hm"], [f" word{n}" for n in range(words)], loop=True)
    reply = LLM(folder, max_model_len=2600).chat("Go", SamplingParams(think="off", **options))
    assert reply.finish_reason == "length"
    assert (2048 < len(reply.token_ids) < 2100) == ended
