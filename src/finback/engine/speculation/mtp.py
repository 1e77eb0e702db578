"""Drafts tokens with DeepSeek's multi-token prediction (MTP) layer.

The layer's entry for position i is made from the model's last hidden state there and token i + 1,
and predicts token i + 2. Its KV cache uses the model's page table, so prefixes are shared.

On a GPU each pass reads the previous one's tokens on the device, so the host waits only once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from finback.engine.batching import Span, assemble
from finback.engine.request import Request
from finback.engine.speculation.base import ChainDrafter, DraftToken, draft_sampler_input
from finback.engine.step import Step
from finback.runners.base import Copy, Runner, States


class MtpDrafter(ChainDrafter):
    reads_hidden_states = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(prior=0.8)
        self._runner = runner
        self._next: dict[Request, tuple[int, int]] = {}  # the last pass's draft, and its row
        self._queued: list[tuple[Any, list[Request]]] = []  # passes that are not yet collected
        self._drafts = defaultdict[Request, list[int | None]](list)  # None where sampling failed

    def review(self, step: Step) -> None:
        """Runs the layer on every accepted position: it is cheap, and cannot catch up later."""
        super().review(step)
        self._collect()
        self._drafts.clear()
        batch, spans, rows = step.batch, dict[Request, Span](), list[int]()
        row_starts, page_starts = batch.row_starts.tolist(), batch.page_starts.tolist()
        for i, (request, span) in enumerate(step.spans.items()):
            end = len(request.tokens) if span.drafts else span.stop + 1
            if following := request.tokens[span.start + 1 : end]:
                # From the batch, since a request that has just finished holds no pages.
                pages = batch.page_tables[0][page_starts[i] : page_starts[i + 1]]
                goes_on = end >= len(request.tokens) and not request.finished
                spans[request] = Span(following, span.start, pages, int(goes_on))
                rows += range(row_starts[i], row_starts[i] + len(following))
        self._run(spans, States(np.array(rows, np.int32), own=False), batch.copies)

    def propose(self, request: Request, break_even: Sequence[float]) -> list[DraftToken]:
        return self.chain(len(break_even) if request in self._next else 0)

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:
        for depth in range(1, max(map(len, wanted.values()))):
            spans, rows = dict[Request, Span](), list[int]()
            for request, proposed in wanted.items():
                if depth < len(proposed) and request in self._next:
                    token, row = self._next[request]
                    spans[request] = Span([token], request.length + depth - 2, request.pages, 1)
                    rows.append(row)
            self._run(spans, States(np.array(rows, np.int32), own=True))
        self._collect()
        for request, proposed in wanted.items():
            found = takewhile(lambda token: token is not None, self._drafts[request])
            for draft, sampled in zip(proposed, found, strict=False):
                draft.token = sampled

    def close(self) -> None:
        self._runner.close()

    def _run(
        self, spans: Mapping[Request, Span], states: States, copies: Sequence[Copy] = ()
    ) -> None:
        self._next = {}
        if not spans:
            return
        batch = assemble(spans.values())
        batch.states, batch.copies = states, copies
        self._runner.submit(batch)
        inputs = {r: draft_sampler_input(r, s.stop + 1) for r, s in spans.items() if s.wanted}
        self._queued.append((self._runner.sample(list(inputs.values())), list(inputs)))
        if not self._runner.overlaps:
            self._collect()
        for index, request in enumerate(inputs):
            if (token := ~index if self._queued else self._drafts[request][-1]) is not None:
                self._next[request] = token, int(batch.logit_rows[index])

    def _collect(self) -> None:
        for handle, requests in self._queued:
            for request, output in zip(requests, self._runner.collect(handle), strict=True):
                self._drafts[request].append(None if output.fault else output.token)
        self._queued.clear()
