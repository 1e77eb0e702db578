"""From a step's work to the flat arrays that a runner takes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from finback.engine.request import Request
from finback.engine.scheduler import Work
from finback.runners.base import NO_INTS, Batch, Draw, Ints, Sampling


def make_batch(work: Work) -> tuple[Batch, list[Request]]:
    """The batch, and the request behind each of its draws."""
    tokens: list[int] = []
    positions: list[int] = []
    pages: list[int] = []
    row_starts, page_starts = [0], [0]
    draws, owners = [], []
    for request, count in work.counts.items():
        start, stop = request.computed, request.computed + count
        for position in range(max(start, request.first_wanted), stop):
            draws.append(make_draw(request, len(tokens) + position - start, position))
            owners.append(request)
        tokens += request.tokens[start:stop]
        positions += range(start, stop)
        pages += request.pages
        row_starts.append(len(tokens))
        page_starts.append(len(pages))

    batch = Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        pages=np.array(pages, np.int32),
        page_starts=np.array(page_starts, np.int32),
        copies=work.copies,
        draws=draws,
    )
    return batch, owners


def make_draw(request: Request, row: int, position: int) -> Draw:
    """For the token that follows this position."""
    sampling = request.sampling
    if position + 1 < request.prompt_length:
        plain, given = Sampling(logprobs=sampling.logprobs), request.tokens[position + 1]
        return Draw(row, position + 1, plain, NO_INTS, 0, NO_INTS, request.keep_logits, given)
    history = np.array(request.tokens, np.int32) if sampling.penalizes else NO_INTS
    return Draw(
        row,
        position + 1,
        sampling,
        history,
        request.prompt_length,
        _banned(request),
        request.keep_logits,
    )


def _banned(request: Request) -> Ints:
    banned, size = NO_INTS, request.sampling.no_repeat_ngram_size
    if len(request.tokens) < request.sampling.min_length:
        banned = np.array(list(request.stop_tokens), np.int32)
    if 0 < size <= len(request.tokens):
        tokens = np.array(request.tokens, np.int32)
        runs = sliding_window_view(tokens, size)
        begun = (runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1)
        banned = np.concatenate([banned, runs[begun, -1]])
    return banned
