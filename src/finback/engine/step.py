"""One forward pass: what the scheduler chose, as a batch."""

from finback.engine.batching import Span, assemble, sampler_input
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
            span = Span(
                [*request.tokens[start : start + count], *drafts], start, request.pages.copy()
            )
            for position in range(max(start, request.first_wanted), span.stop):
                before = drafts[: max(0, position + 1 - len(request.tokens))]
                to_sample.append(sampler_input(request, rows + position - start, position, before))
                self.owners.append(request)
            self.spans.append(span)
            rows += len(span.tokens)
        self.batch = assemble(self.spans, to_sample, schedule.copies) if self.spans else None

    def drafts(self, request: Request) -> list[int]:
        return self.schedule.drafts.get(request, [])
