"""Drafting with DeepSeek's own extra layer.

Its entry for position i is made from the model's last hidden state there and token i + 1, and
predicts token i + 2. Its cache has the model's pages, so prefixes are shared with them.

On a GPU each pass reads the last one's tokens there, so the host waits once for all the drafts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from finback.engine.batching import Span, assemble
from finback.engine.request import Request
from finback.engine.speculation.base import (
    Accepted,
    ChainDrafter,
    DraftToken,
    draft_sampler_input,
)
from finback.runners.base import Runner, States


class MtpDrafter(ChainDrafter):
    def __init__(self, runner: Runner) -> None:
        super().__init__(prior=0.8)
        self._runner = runner
        self._next: dict[Request, tuple[int, int]] = {}  # the last pass's draft, and its row
        self._queued: list[tuple[Any, list[Request]]] = []  # passes that are not collected
        self._drafts = defaultdict[Request, list[int | None]](list)  # None where sampling failed

    def follow(self, kept: Sequence[Accepted], copies: Sequence[tuple[int, int]]) -> None:
        """The layer is cheap, and cannot catch up later, so it sees every position."""
        self._collect()
        self._drafts.clear()
        spans, rows = dict[Request, Span](), list[int]()
        for request, span, first_row in kept:
            if following := request.tokens[span.start + 1 : span.stop + 1]:
                spans[request] = span._replace(tokens=following)
                rows += range(first_row, first_row + len(following))
        self._pass(spans, States(np.array(rows, np.int32), own=False), copies)

    def propose(self, request: Request, floors: Sequence[float]) -> list[DraftToken]:
        return self.chain(len(floors) if request in self._next else 0)

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:
        for depth in range(1, max(map(len, wanted.values()))):
            spans, rows = dict[Request, Span](), list[int]()
            for request, proposed in wanted.items():
                if depth < len(proposed) and request in self._next:
                    token, row = self._next[request]
                    spans[request] = Span([token], len(request.tokens) + depth - 2, request.pages)
                    rows.append(row)
            self._pass(spans, States(np.array(rows, np.int32), own=True), ())
        self._collect()
        for request, proposed in wanted.items():
            found = takewhile(lambda token: token is not None, self._drafts[request])
            for draft, sampled in zip(proposed, found, strict=False):
                draft.token = sampled

    def close(self) -> None:
        self._runner.close()

    def _pass(
        self, spans: Mapping[Request, Span], states: States, copies: Sequence[tuple[int, int]]
    ) -> None:
        self._next = {}
        if not spans:
            return
        ends = accumulate(len(span.tokens) for span in spans.values())
        to_sample = {
            request: draft_sampler_input(request, end - 1, span.stop + 1)
            for (request, span), end in zip(spans.items(), ends, strict=True)
            if span.stop + 1 >= len(request.tokens) and not request.finished
        }
        batch = assemble(spans.values(), list(to_sample.values()), copies)
        batch.states = states
        self._queued.append((self._runner.submit(batch), list(to_sample)))
        if not self._runner.overlaps:
            self._collect()
        for index, (request, each) in enumerate(to_sample.items()):
            token = ~index if self._queued else self._drafts[request][-1]
            if token is not None:
                self._next[request] = token, each.row

    def _collect(self) -> None:
        for handle, requests in self._queued:
            for request, sampled in zip(requests, self._runner.collect(handle, {}), strict=True):
                self._drafts[request].append(None if sampled.fault else sampled.token)
        self._queued.clear()
