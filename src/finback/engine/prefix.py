"""Finding the pages that already hold a prompt's beginning."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

Run = tuple[int, ...]
Parent = int | str  # a page; or for a first page its request's salt, so each salt has its own tree


@dataclass(frozen=True)
class Match:
    pages: list[int]  # whole pages, to be shared
    partial: int | None  # a page that begins as the prompt goes on, to be copied
    length: int  # tokens, in all of these
    extends: bool  # whether the prompt has all the tokens of that partial page

    def without_last(self) -> "Match":
        """With the last position left to be computed again, in a copy of its page."""
        if self.partial is not None:
            return Match(self.pages, self.partial, self.length - 1, False)
        return (
            Match(self.pages[:-1], self.pages[-1], self.length - 1, False) if self.pages else self
        )


class PrefixIndex:
    """A tree of pages, each under the one before it. Tokens are compared, never only hashed."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._children: dict[Parent, dict[Run, int]] = {}
        self._sorted: dict[Parent, list[Run]] = {}  # the same runs, in order
        self._places: dict[int, tuple[Parent, Run]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def add(self, parent: Parent, tokens: Sequence[int], page: int) -> int:
        """Files a page, unless one with these tokens is there. Returns the one that is filed."""
        run = tuple(tokens)
        children = self._children.setdefault(parent, {})
        if run not in children:
            insort(self._sorted.setdefault(parent, []), run)
        filed = children.setdefault(run, page)
        self._places[filed] = parent, run
        return filed

    def remove(self, page: int) -> None:
        """Forgets a page, which must have nothing under it."""
        assert page not in self._children
        parent, run = self._places.pop(page)
        del self._children[parent][run]
        del self._sorted[parent][bisect_left(self._sorted[parent], run)]
        if not self._children[parent]:
            del self._children[parent], self._sorted[parent]

    def match(self, salt: str, tokens: Sequence[int]) -> Match:
        pages: list[int] = []
        while True:
            start = len(pages) * self._page_size
            run = tuple(tokens[start : start + self._page_size])
            parent: Parent = pages[-1] if pages else salt
            children = self._children.get(parent, {})
            if len(run) < self._page_size or run not in children:
                break
            pages.append(children[run])
        # Of thousands of chats under one page, the most alike is next to this one in order.
        runs = self._sorted.get(parent, [])
        at = bisect_left(runs, run)
        near = ((_common_length(run, other), other) for other in runs[max(0, at - 1) : at + 1])
        length, other = max(near, default=(0, ()))
        if not length:
            return Match(pages, None, start, False)
        extends = run[:length] in children
        return Match(pages, children[run[:length] if extends else other], start + length, extends)


def _common_length(a: Run, b: Run) -> int:
    return sum(takewhile(bool, map(int.__eq__, a, b)))
