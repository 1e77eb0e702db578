"""Who holds which page of the KV cache."""

from finback.engine.allocator import Allocator
from finback.engine.prefix import PrefixIndex
from finback.engine.request import Request
from finback.engine.window_pages import WindowPages


class PagePool:
    """The allocator says what `keep` does. Without `reuse`, only beams share prefixes."""

    def __init__(
        self,
        page_count: int,
        page_size: int,
        keep: int,
        *,
        reuse: bool = True,
        windows: WindowPages | None = None,
    ) -> None:
        self.page_count, self.page_size, self.windows = page_count, page_size, windows
        # Whether a position's entry also depends on the next token, as an MTP layer's does.
        self.recomputes_last = False
        self._reuse, self._index = reuse, PrefixIndex(page_size)
        self._allocator = Allocator(range(page_count), keep)

    @property
    def held(self) -> int:
        return len(self._allocator.holders)

    @property
    def touched(self) -> int:
        return self._allocator.touched

    @property
    def spare(self) -> int:
        """So many more pages can be given to any request."""
        unheld = self.page_count - self.held
        return min(unheld, self.windows.spare) if self.windows else unheld

    @property
    def usage(self) -> float:
        return max(self.held / self.page_count, self.windows.usage if self.windows else 0)

    def admit(self, request: Request, copies: list[tuple[int, int]]) -> bool:
        """Gives a request pages for all its tokens, reusing what is cached of them."""
        reusable = request.first_wanted if self._shares(request) else 0
        match = self._index.match(request.salt, request.tokens[:reusable])
        if self.recomputes_last:
            match = match.without_last()
        if self.windows:
            match = self.windows.usable(match)
        shared = sum(page in self._allocator.holders for page in match.pages)
        if self.pages_for(request) - shared > self.page_count - self.held:
            return False
        if self.windows and not self.windows.reserve(request, self.pages_for(request)):
            return False
        request.pages = [self._allocator.hold(page) for page in match.pages]
        request.computed = match.length
        sources = [] if match.partial is None else self.with_window(match.partial)
        if match.partial is not None and match.extends and match.partial in self._allocator.idle:
            # Writing on in that page loses nothing of it, so it stays filed and needs no copy.
            request.pages.append(self._allocator.hold(match.partial))
            sources = []
        self.grow(request)
        self.slide(request)
        if sources:
            # Even if growing evicted that page, nothing writes to it before this copy is made.
            copies += zip(sources, self.with_window(request.pages[len(match.pages)]), strict=True)
        return True

    def grow(self, request: Request, beyond: int = 0) -> bool:
        """Gives it pages for its tokens, and for so many more."""
        if self.windows and not self.windows.reserve(request, self.pages_for(request, beyond)):
            return False
        while len(request.pages) < self.pages_for(request, beyond):
            if self.held == self.page_count:
                return False
            request.pages.append(self._allocator.hold(self._take(request)))
        return True

    def slide(self, request: Request, rows: int = 0) -> None:
        """Gives it the window pages for a step of so many rows, and takes its others."""
        if self.windows:
            self.windows.slide(request, rows)

    def with_window(self, page: int) -> list[int]:
        """It, and its window page if sliding layers have their own."""
        return [page, int(self.windows.table[page])] if self.windows else [page]

    def advance(self, request: Request, count: int) -> None:
        """Notes that more tokens are computed, and lets others find the pages that they fill."""
        first = request.computed // self.page_size
        request.computed += count
        for number in range(first, request.computed // self.page_size):
            self._file(request, number)

    def release(self, request: Request) -> None:
        if request.computed % self.page_size:
            self._file(request, request.computed // self.page_size)
        if self.windows:
            self.windows.release(request)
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
            if self.windows:
                self.windows.replace(request, number, filed)
            request.pages[number] = self._allocator.hold(filed)
            self._drop(own)

    def _shares(self, request: Request) -> bool:
        return self._reuse or request.keeps_pages_since is not None

    def _take(self, request: Request) -> int:
        page = self._allocator.take(request.keeps_pages_since)
        if page in self._index:
            self._index.remove(page)
            if self.windows:
                self.windows.forget(page)
        return page

    def _drop(self, page: int) -> None:
        if self._allocator.drop(page) and page not in self._index:
            self._allocator.free(page)
            if self.windows:
                self.windows.forget(page)
