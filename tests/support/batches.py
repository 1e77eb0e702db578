"""Batches made by hand, for tests of a runner without the engine."""

from itertools import accumulate

import numpy as np

from finback.runners.base import NO_INTS, Batch, SamplerInput, Sampling


def ints(values):
    return np.array(list(values), np.int32)


def draw(position=0, history=(), prompt_length=0, banned=(), mask=None, given=None, **sampling):
    past = ints(history) if history else NO_INTS
    return SamplerInput(
        position, Sampling(**sampling), past, prompt_length, ints(banned), True, mask, given
    )


def batch(*sequences, copies=()):
    """A sequence is (tokens, how many are cached before them, pages). Its last row is sampled."""
    ends = list(accumulate(len(tokens) for tokens, _, _ in sequences))
    return Batch(
        tokens=ints(token for tokens, _, _ in sequences for token in tokens),
        positions=ints(cached + i for tokens, cached, _ in sequences for i in range(len(tokens))),
        row_starts=ints([0, *ends]),
        page_tables=[ints(page for _, _, pages in sequences for page in pages)],
        page_starts=ints(accumulate((len(pages) for _, _, pages in sequences), initial=0)),
        logit_rows=ints(end - 1 for end in ends),
        copies=[(0, *copy) for copy in copies],
    )


def start(runner, batch):
    """Submits a batch and samples it greedily. Returns the handle to collect."""
    runner.submit(batch)
    return runner.sample([draw()] * len(batch.logit_rows))


def run(runner, batch):
    return runner.collect(start(runner, batch))
