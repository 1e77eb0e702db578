"""Handing out the numbers of pages."""

import math
import time
from collections import Counter, OrderedDict


class Allocator:
    """A page is held by requests, idle (held by none, but still worth finding) or free.

    A page that has never been used takes no memory. So once `keep` pages have been touched, idle
    ones are evicted before new ones are taken.
    """

    def __init__(self, numbers: range, keep: int) -> None:
        self.touched = 0
        self.holders: Counter[int] = Counter()
        self.idle: OrderedDict[int, float] = OrderedDict()  # since when, longest first
        self._numbers, self._keep = numbers, min(keep, len(numbers))
        self._free: list[int] = []

    def take(self, keeps_since: float | None) -> int:
        """A page to hold, perhaps an idle one. Those that went idle after that time go last."""
        if self._free:
            return self._free.pop()
        oldest = next(iter(self.idle.values()), math.inf)
        evictable = self.touched >= self._keep and oldest < (keeps_since or math.inf)
        if evictable or self.touched == len(self._numbers):
            return self.idle.popitem(last=False)[0]
        self.touched += 1
        return self._numbers[self.touched - 1]

    def hold(self, page: int) -> int:
        self.holders[page] += 1
        self.idle.pop(page, None)
        return page

    def drop(self, page: int) -> bool:
        """Returns whether that was its last holder, which leaves it idle."""
        self.holders[page] -= 1
        if self.holders[page]:
            return False
        del self.holders[page]
        self.idle[page] = time.perf_counter()
        return True

    def free(self, page: int) -> None:
        del self.idle[page]
        self._free.append(page)
