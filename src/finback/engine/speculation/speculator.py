"""Adds draft tokens to a step, and learns what they cost and how often they are accepted."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from finback.engine.request import DraftTree, Request
from finback.engine.scheduler import Scheduler
from finback.engine.speculation.base import Drafter
from finback.engine.speculation.cost_model import CostModel
from finback.engine.step import Step


@dataclass
class DraftCounts:
    kept: list[int]  # how many verifications accepted 0, 1, 2... drafts
    drafted: int = 0

    @property
    def checks(self) -> int:
        return sum(self.kept)

    @property
    def accepted(self) -> int:
        return sum(count * times for count, times in enumerate(self.kept))


class Speculator:
    """Runs speculative decoding for an engine, by choosing the drafts that each step verifies.

    Drafts follow a request's last token, which must be known. So steps overlap only while the cost
    model finds no draft worth verifying, as in a large batch.
    """

    def __init__(self, drafter: Drafter, max_drafts: int) -> None:
        self.drafter, self._max_drafts = drafter, max_drafts
        self.counts = DraftCounts([0] * (max_drafts + 1))
        self.needs_tokens = False  # whether this step must be recorded before the next is scheduled
        self._costs, self._began = CostModel(), 0.0
        self._known: set[Request] = set()

    def propose(
        self, counts: Mapping[Request, int], scheduler: Scheduler
    ) -> dict[Request, DraftTree]:
        """Returns the drafts to verify in a step, and allocates their pages."""
        if not (rows := sum(counts.values())):
            return {}
        break_even = self._costs.break_even(rows, self._max_drafts)
        break_evens = {
            request: break_even[:room]
            for request, count in counts.items()
            if count == request.length - request.computed == 1
            and (room := request.max_tokens - request.generated - 1) > 0
        }
        seconds, reserve = self._costs.step_seconds(rows), scheduler.make_room_for_drafts
        proposals = self.drafter.propose_all(break_evens, seconds, reserve)
        self._known.update(proposals)
        chosen = self._costs.choose(list(proposals.values()), rows, scheduler.max_rows - rows)
        self.needs_tokens = any(chosen) or self.drafter.reads_hidden_states
        # A request whose token is in flight gets no drafts now. They only show that some would pay.
        wanted = {
            request: proposed[:count]
            for (request, proposed), count in zip(proposals.items(), chosen, strict=True)
            if count and not request.placeholder and reserve(request, count)
        }
        if wanted:
            began = time.perf_counter()
            self.drafter.fill(wanted)
            self._costs.record_drafting(time.perf_counter() - began, max(map(len, wanted.values())))
        trees = {}
        for request, proposed in wanted.items():
            tokens = [draft.token for draft in proposed if draft.token is not None]
            trees[request] = DraftTree(tokens, [draft.parent for draft in proposed[: len(tokens)]])
        if wanted or not any(request.placeholder for request in counts):
            self._began = time.perf_counter()  # an overlapped step is timed from the last review
        return trees

    def review(self, step: Step) -> None:
        """Learns from a step whose tokens have just been recorded."""
        drafted = 0
        for request, span in step.spans.items():
            if span.drafts.tokens:
                drafted += len(span.drafts)
                self.counts.kept[max(len(request.tokens) - span.stop - 1, 0)] += 1
        self.counts.drafted += drafted
        self.drafter.review(step)
        began, self._began = self._began, time.perf_counter()
        if len(step.batch.tokens) - drafted == len(step.spans):  # prefill rows would cost less
            self._costs.record_step(self._began - began, len(step.spans), drafted)

    def forget_released(self) -> None:
        for request in [request for request in self._known if not request.pages]:
            self._known.remove(request)
            self.drafter.forget(request)
