"""Keeping the pages of long prompts on disk, so that they outlast the engine."""

import hashlib
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from finback.engine.page_files import PageFiles
from finback.engine.pages import PagePool
from finback.engine.request import Request
from finback.engine.scheduler import Schedule
from finback.runners.base import PageAccess

_SHORTEST = 256  # tokens; a shorter prompt is soon computed
_WINDOW = "w"  # ends the name of a window page


@dataclass
class _Prompt:
    names: list[str]  # of its whole pages
    kept: int = 0


class PromptCache:
    """A page's name is a hash of the model's `identity`, the salt, and all tokens to its end.
    A window page has a file of its own, since only the last few are needed to go on."""

    def __init__(
        self, runner: PageAccess, pages: PagePool, files: PageFiles, identity: str
    ) -> None:
        self._runner, self._pages, self._files, self._identity = runner, pages, files, identity
        self._prompts: WeakKeyDictionary[Request, _Prompt] = WeakKeyDictionary()

    def restore(self, schedule: Schedule) -> None:
        """Gives each new request what the disk has beyond that which memory had."""
        for request, count in schedule.counts.items():
            is_new = request not in self._prompts and not request.generated
            if is_new and request.prompt_length >= _SHORTEST:
                self._prompts[request] = prompt = _Prompt(self._names(request))
                self._runner.rearrange(schedule.moves, schedule.copies)  # which go before any write
                schedule.moves, schedule.copies = [], []
                self._read(request, prompt.names)
                request.cached_tokens = request.computed
                schedule.counts[request] = min(count, request.pending)
                self._pages.slide(request, schedule.counts[request])

    def save(self, schedule: Schedule) -> None:
        """After the step's pass, and before any of its requests ends."""
        for request in schedule.counts:
            if (prompt := self._prompts.get(request)) is None:
                continue
            computed = min(len(prompt.names), request.computed // self._pages.page_size)
            for number in range(prompt.kept, computed):
                pages = self._pages.with_window(request.pages[number])
                for page, suffix in zip(pages, ("", _WINDOW), strict=False):
                    name = prompt.names[number] + suffix
                    is_new = page >= 0 and not self._files.has(name)
                    layers = self._runner.page(page) if is_new else None
                    data = None if layers is None else b"".join(layer.data for layer in layers)
                    self._files.keep(name, number, data)
            prompt.kept = max(prompt.kept, computed)

    def close(self) -> None:
        self._files.close()

    def _names(self, request: Request) -> list[str]:
        size, names = self._pages.page_size, []
        digest = hashlib.sha256(ascii((self._identity, request.salt)).encode())
        for end in range(size, request.prompt_length + 1, size):
            digest.update(request.tokens[end - size : end])
            names.append(digest.hexdigest())
        return names

    def _read(self, request: Request, names: list[str]) -> None:
        size, windows = self._pages.page_size, self._pages.windows
        first = end = request.computed // size
        while end < request.first_wanted // size:
            if (data := self._data(names[end], request.pages[end])) is None:
                break
            self._write(request.pages[end], data)
            end += 1
        found: dict[int, memoryview] = {}
        if windows:  # from the end, back to where a whole window has been found
            for number in reversed(range(first, end)):
                if number < windows.first_place(end * size):
                    break
                if (data := self._data(names[number] + _WINDOW, windows.numbers[0])) is None:
                    end, found = number, {}
                else:
                    found[number] = data
        if end == first:
            return
        if windows:
            windows.forget_partial(request)
        self._pages.advance(request, end * size - request.computed)
        self._pages.slide(request)
        for number, data in found.items():
            self._write(self._pages.with_window(request.pages[number])[1], data)

    def _data(self, name: str, like: int) -> memoryview | None:
        """That file's, if it has as many bytes as this page."""
        return self._files.read(name, sum(map(len, self._runner.page(like))))

    def _write(self, page: int, data: memoryview) -> None:
        for layer in self._runner.page(page):
            layer[:], data = np.frombuffer(data[: len(layer)], np.uint8), data[len(layer) :]
