"""One forward pass: what the scheduler chose, as a batch."""

from finback.engine.batching import Span, assemble, sampler_input
from finback.engine.drafts import NO_DRAFTS, DraftTree
from finback.engine.request import Request
from finback.engine.scheduler import Schedule
from finback.runners.base import Mask, SamplerInput


class Step:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.spans: list[Span] = []  # one for each request, drafts included
        self.owners: list[Request] = []  # one for each token to sample
        self.masks: dict[int, Mask] = {}  # once they are known, by the index of such a token
        to_sample: list[SamplerInput] = []
        rows = 0
        for request, count in schedule.counts.items():
            start, drafts = request.computed, self.drafts(request)
            tokens = [*request.tokens[start : start + count], *drafts.tokens]
            for position in range(max(start, request.first_wanted), start + count):
                to_sample.append(sampler_input(request, rows + position - start, position))
            first = len(to_sample)
            for draft, parent in enumerate(drafts.parents):
                path = drafts.path(draft)
                each = sampler_input(request, rows + 1 + draft, start + len(path), path)
                each.parent, each.draft = first + parent, path[-1]
                to_sample.append(each)
            self.owners += [request] * (len(to_sample) - len(self.owners))
            self.spans.append(Span(tokens, start, request.pages.copy(), drafts.parents))
            rows += len(tokens)
        self.batch = assemble(self.spans, to_sample, schedule.copies) if self.spans else None
        if self.batch:
            self.batch.moves = schedule.moves
            if schedule.window_table is not None:
                self.batch.window_pages = schedule.window_table[self.batch.pages]

    def drafts(self, request: Request) -> DraftTree:
        return self.schedule.drafts.get(request, NO_DRAFTS)
