"""Batches made by hand, for tests of a runner without the engine."""

from itertools import accumulate

import numpy as np

from finback.runners.base import NO_INTS, Batch, SamplerInput, Sampling


def ints(values):
    return np.array(list(values), np.int32)


def draw(row=0, position=0, history=(), prompt_length=0, banned=(), given=None, **sampling):
    past = ints(history) if history else NO_INTS
    return SamplerInput(
        row, position, Sampling(**sampling), past, prompt_length, ints(banned), True, given
    )


def batch(*sequences, copies=()):
    """A sequence is (tokens, how many are cached before them, pages). Each gets a greedy draw."""
    ends = list(accumulate(len(tokens) for tokens, _, _ in sequences))
    return Batch(
        tokens=ints(token for tokens, _, _ in sequences for token in tokens),
        positions=ints(cached + i for tokens, cached, _ in sequences for i in range(len(tokens))),
        row_starts=ints([0, *ends]),
        pages=ints(page for _, _, pages in sequences for page in pages),
        page_starts=ints(accumulate((len(pages) for _, _, pages in sequences), initial=0)),
        copies=copies,
        to_sample=[draw(end - 1) for end in ends],
    )
