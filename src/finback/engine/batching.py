"""Turning a step's scheduled work into the flat arrays that a runner takes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from finback.engine.request import Request
from finback.runners.base import NO_INTS, Batch, Ints, SamplerInput, Sampling


class Span(NamedTuple):
    """Tokens of one sequence, for consecutive slots."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    parents: Sequence[int] = ()  # of the drafts that follow its first token, as in a DraftTree

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def assemble(
    spans: Iterable[Span], to_sample: Sequence[SamplerInput], copies: Sequence[tuple[int, int]]
) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    pages: list[int] = []
    row_starts, page_starts = [0], [0]
    branches: dict[int, int] = {}  # the parents that are not the row before
    for span in spans:
        first = len(tokens)
        tokens += span.tokens
        positions += range(span.start, span.stop - len(span.parents))
        for draft, parent in enumerate(span.parents):
            positions.append(positions[first + 1 + parent] + 1)
            if parent != draft - 1:
                branches[first + 1 + draft] = first + 1 + parent
        pages += span.pages
        row_starts.append(len(tokens))
        page_starts.append(len(pages))
    parents = [branches.get(row, row - 1) for row in range(len(tokens))] if branches else None
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        pages=np.array(pages, np.int32),
        page_starts=np.array(page_starts, np.int32),
        copies=copies,
        to_sample=to_sample,
        parents=np.array(parents, np.int32) if parents else None,
    )


def sampler_input(
    request: Request, row: int, position: int, drafts: Sequence[int] = ()
) -> SamplerInput:
    """Builds the sampler's input for the token after `position`, given these accepted drafts."""
    sampling = request.sampling
    if position + 1 < request.prompt_length:
        plain, given = Sampling(logprobs=sampling.logprobs), request.tokens[position + 1]
        return SamplerInput(
            row, position + 1, plain, NO_INTS, 0, NO_INTS, request.keep_logits, given
        )
    history = NO_INTS
    if sampling.penalizes or sampling.no_repeat_ngram_size:
        history = np.concatenate([request.tokens, np.array(drafts, np.int32)])
    forgotten = max(len(history) - sampling.penalty_window, 0) if sampling.penalty_window else 0
    return SamplerInput(
        row,
        position + 1,
        sampling,
        history[forgotten:] if sampling.penalizes else NO_INTS,
        max(request.prompt_length - forgotten, 0),
        _banned(request, position + 1, history),
        request.keep_logits,
    )


def _banned(request: Request, length: int, history: Ints) -> Ints:
    banned, size = NO_INTS, request.sampling.no_repeat_ngram_size
    if request.guide and request.guide.banned:
        banned = np.array(request.guide.banned, np.int32)
    if length < request.sampling.min_length:
        banned = np.array([*banned, *request.stop_tokens], np.int32)
    if 0 < size <= length:
        banned = np.concatenate([banned, _repeating(history, size)])
    return banned


def _repeating(history: Ints, size: int) -> Ints:
    """The tokens that would complete an n-gram of this size that the history already has."""
    if size == 1:
        return history
    # One quick scan finds the few places that follow the last token, and only those are compared.
    places = np.flatnonzero(history[size - 2 : -1] == history[-1]) + (size - 1)
    for back in range(2, size):
        if not len(places := places[history[places - back] == history[-back]]):
            break
    return history[places]
