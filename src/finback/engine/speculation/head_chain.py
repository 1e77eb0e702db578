"""Drafts a chain of tokens with a draft head, for a runner that cannot verify trees.

On a GPU each pass reads the previous one's tokens on the device, so the host waits only once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from finback.engine.batching import Span
from finback.engine.request import Request
from finback.engine.speculation.base import ChainDrafter, DraftToken, draft_sampler_input
from finback.engine.speculation.head import HeadRows, accepted_rows, head_batch, uncached
from finback.engine.step import Step
from finback.runners.base import Copy, Runner


class HeadChainDrafter(ChainDrafter):
    reads_hidden_states = True

    def __init__(self, runner: Runner, *, has_cache: bool, noise: float) -> None:
        super().__init__(prior=0.8)
        self._runner, self._has_cache, self._noise = runner, has_cache, noise
        self._next: dict[Request, tuple[int, int]] = {}  # the last pass's draft, and its slot
        self._queued: list[tuple[Any, list[Request]]] = []  # passes that are not yet collected
        self._drafts = defaultdict[Request, list[int | None]](list)  # None where sampling failed

    def review(self, step: Step) -> None:
        """Runs the draft head on the accepted tokens, whose states the next step overwrites."""
        super().review(step)
        self._collect()
        self._drafts.clear()
        self._run(accepted_rows(step, has_cache=self._has_cache), 0, step.batch.copies)

    def propose(self, request: Request, break_even: Sequence[float]) -> list[DraftToken]:
        return self.chain(len(break_even) if request in self._next else 0)

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:
        for depth in range(1, max(map(len, wanted.values()))):
            rows = dict[Request, HeadRows]()
            for request, proposed in wanted.items():
                if depth < len(proposed) and request in self._next:
                    token, slot = self._next[request]
                    rows[request] = uncached([token], [~slot])
                    if self._has_cache:
                        position = request.length + depth - 2
                        rows[request].span = Span([token], position, request.pages, 1)
            self._run(rows, depth)
        self._collect()
        for request, proposed in wanted.items():
            found = takewhile(lambda token: token is not None, self._drafts[request])
            for draft, sampled in zip(proposed, found, strict=False):
                draft.token = sampled

    def close(self) -> None:
        self._runner.close()

    def _run(
        self, rows: Mapping[Request, HeadRows], depth: int, copies: Sequence[Copy] = ()
    ) -> None:
        self._next = {}
        if not rows:
            return
        self._runner.submit(head_batch(rows.values(), 0, copies))
        inputs = {
            request: draft_sampler_input(request, request.length + depth, self._noise)
            for request, own in rows.items()
            if own.span.wanted
        }
        self._queued.append((self._runner.sample(list(inputs.values())), list(inputs)))
        if not self._runner.overlaps:
            self._collect()
        for index, request in enumerate(inputs):
            if (token := ~index if self._queued else self._drafts[request][-1]) is not None:
                self._next[request] = token, index

    def _collect(self) -> None:
        for handle, requests in self._queued:
            for request, output in zip(requests, self._runner.collect(handle), strict=True):
                self._drafts[request].append(None if output.fault else output.token)
        self._queued.clear()
