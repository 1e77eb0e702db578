"""The cache of sliding layers, which need only the last positions of a sequence."""

import numpy as np

from finback.engine.allocator import Allocator
from finback.engine.prefix import Match
from finback.engine.request import Request
from finback.runners.base import Window

# Pages of a reply that stay behind its window, for a next turn that differs near its end.
_TRAIL = 8


class WindowPages:
    """A page may have a window page, with the same positions for the sliding layers.

    A request holds those within its window. The ones that it leaves go idle if they are its
    prompt's, where another prompt is likely to branch off, and are used again if they are its
    reply's. A request reserves its window when it gets its pages, so that a step never runs out.
    """

    def __init__(self, window: Window, count: int, page_count: int, keep: int) -> None:
        self.numbers = range(page_count, page_count + count)
        self.table = np.full(page_count, -1, np.int32)  # each page's window page
        self.spare = count - window.step_pages  # that are not reserved
        self._window, self._allocator = window, Allocator(self.numbers, keep)
        self._owners: dict[int, int] = {}  # the table, backwards
        self._reserved: dict[Request, int] = {}
        self._held: dict[Request, range] = {}  # as places in the request's pages

    @property
    def touched(self) -> int:
        return self._allocator.touched

    @property
    def usage(self) -> float:
        return len(self._allocator.holders) / len(self.numbers)

    def first_place(self, computed: int) -> int:
        """Of the pages that a sequence needs to go on from so many tokens."""
        return max(computed - self._window.size, 0) // self._window.page_size

    def usable(self, match: Match) -> Match:
        """Its longest beginning whose window is all there."""
        pages = [*match.pages, *([] if match.partial is None else [match.partial])]
        end, length = len(pages), match.length
        for place in reversed(range(end)):
            if place < self.first_place(length):
                break
            if self.table[pages[place]] < 0:
                end, length = place, place * self._window.page_size
        return match if end == len(pages) else Match(pages[:end], None, length, False)

    def reserve(self, request: Request, pages: int) -> bool:
        """For a sequence of so many pages."""
        more = max(min(pages, self._window.sequence_pages) - self._reserved.get(request, 0), 0)
        if more > self.spare:
            return False
        self._reserved[request] = self._reserved.get(request, 0) + more
        self.spare -= more
        return True

    def slide(self, request: Request, rows: int) -> None:
        """Has it hold just what a step of so many rows reads and writes."""
        end = -(-(request.computed + rows) // self._window.page_size)
        self._hold(request, range(self.first_place(request.computed), end))

    def forget_partial(self, request: Request) -> None:
        """For a request that will not compute the rest of its last page."""
        whole = request.computed // self._window.page_size
        self._hold(request, range(self.first_place(request.computed), whole))
        self.forget(request.pages[whole])

    def release(self, request: Request) -> None:
        for place in reversed(self._held.pop(request, ())):
            self._allocator.drop(int(self.table[request.pages[place]]))
        self.spare += self._reserved.pop(request, 0)

    def replace(self, request: Request, place: int, page: int) -> None:
        """Before the request gives up its page there for this one, which has the same tokens."""
        if place not in self._held[request]:
            return
        own = int(self.table[request.pages[place]])
        if self.table[page] < 0:
            self._give(own, page)
        else:
            self._allocator.hold(int(self.table[page]))
            self._allocator.drop(own)

    def forget(self, page: int) -> None:
        """Frees its window page, unless a request holds that."""
        if (own := int(self.table[page])) in self._allocator.idle:
            self._allocator.free(own)
            self.table[self._owners.pop(own)] = -1

    def _hold(self, request: Request, places: range) -> None:
        if places == (before := self._held.get(request, range(0))):
            self._held[request] = places
            return
        for place in before:
            if place not in places:
                self._leave(request, place)
        # In order, so that no page is evicted for a later one.
        for place in places:
            if place not in before:
                if self.table[page := request.pages[place]] < 0:
                    self._give(self._allocator.take(request.keeps_pages_since), page)
                self._allocator.hold(int(self.table[page]))
        self._held[request] = places

    def _leave(self, request: Request, place: int) -> None:
        size = self._window.page_size
        self._allocator.drop(int(self.table[request.pages[place]]))
        if place * size >= request.computed:  # it had only drafts
            self.forget(request.pages[place])
        elif (place - _TRAIL) * size >= request.prompt_length:
            self.forget(request.pages[place - _TRAIL])

    def _give(self, own: int, page: int) -> None:
        if own in self._owners:
            self.table[self._owners[own]] = -1
        self.table[page], self._owners[own] = own, page
