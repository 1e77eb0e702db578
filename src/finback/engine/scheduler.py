"""Choosing the work of each step."""

import time
from collections import deque
from dataclasses import dataclass, field

from finback.engine.drafts import DraftTree
from finback.engine.pages import PagePool
from finback.engine.request import Request
from finback.runners.base import Ints


@dataclass
class Schedule:
    counts: dict[Request, int] = field(default_factory=dict)  # tokens to compute for each
    drafts: dict[Request, DraftTree] = field(default_factory=dict)  # and draft tokens after those
    copies: list[tuple[int, int]] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)
    window_table: Ints | None = None  # each page's window page


class Scheduler:
    """Streams that are decoding go first, so that a long prompt never stalls them."""

    def __init__(self, pages: PagePool, max_rows: int, max_requests: int) -> None:
        self.pages = pages
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.parked: set[Request] = set()
        self.preemptions = 0
        self._moves: list[tuple[int, int]] = []
        self.max_rows, self.max_requests = max_rows, min(max_requests, max_rows)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.parked:
            self.parked.remove(request)
        else:
            (self.running if request.pages else self.waiting).remove(request)
            self.pages.release(request)

    def park(self, request: Request) -> None:
        """Sets a request aside. It holds nothing meanwhile, but its pages stay to be found."""
        if not request.finished:
            self.remove(request)
            self.parked.add(request)

    def resume(self, request: Request) -> None:
        if request in self.parked:
            self.parked.remove(request)
            self.waiting.appendleft(request)

    def schedule(self) -> Schedule:
        self._make_room()
        for request in self.running:
            self.pages.slide(request)
        windows = self.pages.windows
        schedule, budget = Schedule(window_table=windows.table if windows else None), self.max_rows
        for request in sorted(self.running, key=lambda request: request.pending > 1):
            if budget and request.pending:
                schedule.counts[request] = min(request.pending, budget)
                budget -= schedule.counts[request]
        while budget and (request_in := self._admit(schedule)):
            schedule.counts[request_in] = min(request_in.pending, budget)
            budget -= schedule.counts[request_in]
        for request, count in schedule.counts.items():
            self.pages.slide(request, count)
        if schedule.counts:
            schedule.moves, self._moves = self._moves, []
        return schedule

    def accept_draft(self, request: Request, slot: int) -> None:
        """The request's last token was computed at this slot. If it lay on a branch, the next pass
        moves it to its position, before anything else reads or writes the cache."""
        if slot != request.computed:
            size, pages = self.pages.page_size, request.pages
            sources, targets = (
                [page * size + i % size for page in self.pages.with_window(pages[i // size])]
                for i in (slot, request.computed)
            )
            self._moves += zip(sources, targets, strict=True)
        request.accepted += 1
        self.pages.advance(request, 1)

    def make_room_for_drafts(self, request: Request, count: int) -> bool:
        """Leaves each running request a page, so that drafts never cause a preemption."""
        spare = self.pages.spare - len(self.running)
        needed = self.pages.pages_for(request, count) - len(request.pages)
        if needed > max(spare, 0) or not self.pages.grow(request, beyond=count):
            return False
        self.pages.slide(request, request.pending + count)
        return True

    def _make_room(self) -> None:
        """When pages run out the newest request waits; computing it again gives the same text."""
        index = 0
        while index < len(self.running):
            if self.pages.grow(self.running[index]):
                index += 1
            else:
                newest = self.running.pop()
                self.pages.release(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _admit(self, schedule: Schedule) -> Request | None:
        if len(self.running) == self.max_requests or not self.waiting:
            return None
        leader = self.waiting[0].leader
        if leader in schedule.counts and not leader.generated:
            return None
        if not self.pages.admit(self.waiting[0], schedule.copies):
            return None
        self.running.append(request := self.waiting.popleft())
        if request.started is None:
            request.started, request.cached_tokens = time.perf_counter(), request.computed
        return request
