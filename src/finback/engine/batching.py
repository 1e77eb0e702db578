"""From a step's work to the flat arrays that a runner takes."""

import numpy as np

from finback.engine.request import Request
from finback.engine.scheduler import Work
from finback.runners.base import NO_INTS, Batch, Draw


def make_batch(work: Work) -> tuple[Batch, list[Request]]:
    """The batch, and the request behind each of its draws."""
    tokens: list[int] = []
    positions: list[int] = []
    pages: list[int] = []
    row_starts, page_starts = [0], [0]
    draws, owners = [], []
    for request, count in work.counts.items():
        start, stop = request.computed, request.computed + count
        sampling, scoring = request.sampling, request.score_prompt
        for position in range(
            max(start, request.scored if scoring else len(request.tokens) - 1), stop
        ):
            row = len(tokens) + position - start
            history = np.array(request.tokens, np.int32) if sampling.penalizes else NO_INTS
            draws.append(Draw(row, position + 1, sampling, history, request.prompt_length, scoring))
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
