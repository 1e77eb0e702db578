"""Who holds which page of the KV cache."""

import math
import time
from collections import Counter, OrderedDict

from finback.engine.prefix import PrefixIndex
from finback.engine.request import Request


class PagePool:
    """A page is held by requests, idle (held by none, but still worth finding) or free.

    A page that has never been used takes no memory. So once `keep` pages have been touched, idle
    ones are evicted before new ones are taken. Without `reuse`, only beams share prefixes.
    """

    def __init__(self, page_count: int, page_size: int, keep: int, *, reuse: bool = True) -> None:
        self.page_count, self.page_size = page_count, page_size
        self.touched = 0
        # Whether a position's entry also depends on the next token, as an MTP layer's does.
        self.recomputes_last = False
        self._keep, self._reuse = min(keep, page_count), reuse
        self._index = PrefixIndex(page_size)
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, float] = OrderedDict()  # since when, longest first
        self._free: list[int] = []

    @property
    def held(self) -> int:
        return len(self._holders)

    def admit(self, request: Request, copies: list[tuple[int, int]]) -> bool:
        """Gives a request pages for all its tokens, reusing what is cached of them."""
        reusable = request.first_wanted if self._shares(request) else 0
        match = self._index.match(request.salt, request.tokens[:reusable])
        if self.recomputes_last:
            match = match.without_last()
        shared = sum(page in self._holders for page in match.pages)
        if self.pages_for(request) - shared > self.page_count - self.held:
            return False
        request.pages = [self._hold(page) for page in match.pages]
        request.computed = match.length
        if match.partial is not None and match.extends and match.partial in self._idle:
            # Writing on in that page loses nothing of it, so it stays filed and needs no copy.
            request.pages.append(self._hold(match.partial))
            return self.grow(request)
        self.grow(request)
        if match.partial is not None:
            # Even if growing evicted that page, nothing writes to it before this copy is made.
            copies.append((match.partial, request.pages[len(match.pages)]))
        return True

    def grow(self, request: Request, beyond: int = 0) -> bool:
        """Gives it pages for its tokens, and for so many more."""
        while len(request.pages) < self.pages_for(request, beyond):
            if self.held == self.page_count:
                return False
            request.pages.append(self._hold(self._take(request)))
        return True

    def advance(self, request: Request, count: int) -> None:
        """Notes that more tokens are computed, and lets others find the pages that they fill."""
        first = request.computed // self.page_size
        request.computed += count
        for number in range(first, request.computed // self.page_size):
            self._file(request, number)

    def release(self, request: Request) -> None:
        if request.computed % self.page_size:
            self._file(request, request.computed // self.page_size)
        # Last page first: a page must go idle, and so be evicted, before the one it is filed under.
        while request.pages:
            self._drop(request.pages.pop())
        request.computed = 0

    def pages_for(self, request: Request, beyond: int = 0) -> int:
        return -(-(len(request.tokens) + beyond) // self.page_size)

    def _file(self, request: Request, number: int) -> None:
        if not self._shares(request):
            return
        start, own = number * self.page_size, request.pages[number]
        if own in self._index:  # under the fewer tokens that it held
            self._index.remove(own)
        tokens = request.tokens[start : min(start + self.page_size, request.computed)]
        filed = self._index.add(request.pages[number - 1] if number else request.salt, tokens, own)
        if filed != own:  # another request computed the same page
            request.pages[number] = self._hold(filed)
            self._drop(own)

    def _shares(self, request: Request) -> bool:
        return self._reuse or request.keeps_pages_since is not None

    def _take(self, request: Request) -> int:
        if self._free:
            return self._free.pop()
        oldest = next(iter(self._idle.values()), math.inf)
        evictable = self.touched >= self._keep and oldest < (request.keeps_pages_since or math.inf)
        if evictable or self.touched == self.page_count:
            page, _ = self._idle.popitem(last=False)
            self._index.remove(page)
            return page
        self.touched += 1
        return self.touched - 1

    def _hold(self, page: int) -> int:
        self._holders[page] += 1
        self._idle.pop(page, None)
        return page

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._index:
            self._idle[page] = time.perf_counter()
        else:
            self._free.append(page)
