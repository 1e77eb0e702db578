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


@dataclass
class _Prompt:
    names: list[str]  # of its whole pages
    kept: int = 0


class PromptCache:
    """A page's name is a hash of the model's `identity`, the salt, and all tokens to its end."""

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

    def save(self, schedule: Schedule) -> None:
        """After the step's pass, and before any of its requests ends."""
        for request in schedule.counts:
            if (prompt := self._prompts.get(request)) is None:
                continue
            computed = min(len(prompt.names), request.computed // self._pages.page_size)
            for number in range(prompt.kept, computed):
                name, page = prompt.names[number], self._runner.page(request.pages[number])
                self._files.keep(
                    name,
                    number,
                    None if self._files.has(name) else b"".join(layer.data for layer in page),
                )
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
        size = self._pages.page_size
        for number in range(request.computed // size, request.first_wanted // size):
            layers = self._runner.page(request.pages[number])
            if (data := self._files.read(names[number], sum(map(len, layers)))) is None:
                return
            for layer in layers:
                layer[:], data = np.frombuffer(data[: len(layer)], np.uint8), data[len(layer) :]
            self._pages.advance(request, (number + 1) * size - request.computed)
