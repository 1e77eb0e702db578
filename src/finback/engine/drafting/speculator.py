"""Adding drafts to a step, and learning from how they fare."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from finback.engine.batching import Span
from finback.engine.drafting.base import Drafter, Guess, Kept
from finback.engine.drafting.economy import Economy
from finback.engine.request import Request
from finback.engine.scheduler import Scheduler, Work


@dataclass
class Tally:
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
        self.drafter, self.most, self.tally = drafter, most, Tally([0] * (most + 1))
        self._economy = Economy()
        self._offers: dict[Request, list[Guess]] = {}
        self._known: set[Request] = set()
        self._began = 0.0

    def add_drafts(self, work: Work, scheduler: Scheduler) -> None:
        self._offers = offers = {
            request: self.drafter.offer(request, min(self.most, room))
            for request, count in work.counts.items()
            if count == request.pending == 1
            and (room := request.max_tokens - request.generated - 1) > 0
        }
        self._known.update(offers)
        rows = sum(work.counts.values())
        counts = self._economy.choose(list(offers.values()), rows, scheduler.max_rows - rows)
        wanted = {
            request: guesses[:count]
            for (request, guesses), count in zip(offers.items(), counts, strict=True)
            if count and scheduler.make_room_for_drafts(request, count)
        }
        if wanted:
            began = time.perf_counter()
            self.drafter.fill(wanted)
            self._economy.guessing_took(time.perf_counter() - began, max(map(len, wanted.values())))
        for request, guesses in wanted.items():
            work.drafts[request] = [guess.token for guess in guesses if guess.token is not None]
        self._began = time.perf_counter()

    def review(self, work: Work, spans: Sequence[Span]) -> None:
        """Once the step's tokens are recorded. `spans` are what it computed."""
        kept, row = [], 0
        for (request, count), span in zip(work.counts.items(), spans, strict=True):
            said = request.tokens[span.start + count :] if request in self._offers else ()
            accepted = max(len(said) - 1, 0)
            kept.append(Kept(request, span._replace(tokens=span.tokens[: count + accepted]), row))
            row += len(span.tokens)
            # Also a guess that was not checked may be judged, if its token is known.
            for guess, token in zip(self._offers.get(request, ()), said, strict=False):
                if guess.token is not None:
                    self._economy.judge(guess.kind, guess.token == token)
            if drafts := work.drafts.get(request):
                self.tally.drafted += len(drafts)
                self.tally.kept[accepted] += 1
        self.drafter.follow(kept, work.copies)
        rows = sum(work.counts.values())
        if rows == len(work.counts) > 0:  # a prompt's rows cost less than those of streams
            self._economy.step_took(time.perf_counter() - self._began, rows, row - rows)
        for request in [request for request in self._known if not request.pages]:
            self._known.remove(request)
            self.drafter.forget(request)
        self._offers = {}
