"""Adding drafts to a step, and learning what they cost and how often they are accepted."""

import time
from dataclasses import dataclass

from finback.engine.batching import Span
from finback.engine.drafts import DraftTree
from finback.engine.request import Request
from finback.engine.scheduler import Schedule, Scheduler
from finback.engine.speculation.base import Accepted, Drafter, DraftToken, Outcome
from finback.engine.speculation.cost_model import CostModel
from finback.engine.step import Step


@dataclass
class DraftCounts:
    kept: list[int]  # how often a sequence whose drafts were checked kept 0, 1, 2... of them
    drafted: int = 0

    @property
    def checks(self) -> int:
        return sum(self.kept)

    @property
    def accepted(self) -> int:
        return sum(count * times for count, times in enumerate(self.kept))


class Speculator:
    def __init__(self, drafter: Drafter, most: int) -> None:
        self.drafter, self.most, self.counts = drafter, most, DraftCounts([0] * (most + 1))
        self._costs = CostModel()
        self._proposals: dict[Request, list[DraftToken]] = {}
        self._known: set[Request] = set()
        self._began = 0.0

    def add_drafts(self, schedule: Schedule, scheduler: Scheduler) -> None:
        if not schedule.counts:
            return
        rows = sum(schedule.counts.values())
        floors = self._costs.floors(rows, self.most)
        self._proposals = proposals = {
            request: self.drafter.propose(request, floors[:room])
            for request, count in schedule.counts.items()
            if count == request.pending == 1
            and (room := request.max_tokens - request.generated - 1) > 0
        }
        self._known.update(proposals)
        counts = self._costs.choose(list(proposals.values()), rows, scheduler.max_rows - rows)
        wanted = {
            request: proposed[:count]
            for (request, proposed), count in zip(proposals.items(), counts, strict=True)
            if count and scheduler.make_room_for_drafts(request, count)
        }
        if wanted:
            began = time.perf_counter()
            self.drafter.fill(wanted)
            self._costs.record_drafting(time.perf_counter() - began, max(map(len, wanted.values())))
        for request, proposed in wanted.items():
            tokens = [draft.token for draft in proposed if draft.token is not None]
            schedule.drafts[request] = DraftTree(
                tokens, [d.parent for d in proposed[: len(tokens)]]
            )
        self._began = time.perf_counter()

    def review(self, step: Step) -> None:
        """Once the step's tokens are recorded."""
        schedule, spans, kept, row = step.schedule, step.spans, [], 0
        outcomes: list[Outcome] = []
        for (request, count), span in zip(schedule.counts.items(), spans, strict=True):
            new_tokens = request.tokens[span.start + count :] if request in self._proposals else ()
            accepted = max(len(new_tokens) - 1, 0)
            tokens = request.tokens[span.start : span.start + count + accepted]
            kept.append(Accepted(request, Span(tokens, span.start, span.pages), row))
            row += len(span.tokens)
            outcomes.append((self._proposals.get(request, ()), new_tokens))
            if drafts := schedule.drafts.get(request):
                self.counts.drafted += len(drafts)
                self.counts.kept[accepted] += 1
        self.drafter.review(outcomes)
        self.drafter.follow(kept, schedule.copies)
        rows = sum(schedule.counts.values())
        if rows == len(schedule.counts) > 0:  # a prompt's rows cost less than those of streams
            self._costs.record_step(time.perf_counter() - self._began, rows, row - rows)
        for request in [request for request in self._known if not request.pages]:
            self._known.remove(request)
            self.drafter.forget(request)
        self._proposals = {}
