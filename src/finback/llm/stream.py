"""Waiting for what the engine says about a request."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from finback.engine.request import Request, Update
from finback.errors import FinbackError
from finback.runners.base import Drawn
from finback.text.reply import Delta, Reply, Transcript


class Inbox:
    def __init__(self, request: Request) -> None:
        self._updates: SimpleQueue[Update] = SimpleQueue()
        request.listener = self._updates.put

    def get(self) -> Update:
        while True:
            with suppress(Empty):
                return self._updates.get(timeout=0.2)  # Windows delivers Ctrl-C only between waits

    def get_drawn(self) -> Drawn:
        update = self.get()
        if update.drawn is None:
            raise update.error or FinbackError("The request was cancelled.")
        return update.drawn


class Stream:
    """A reply's deltas as they come. Leaving it, or dropping it, cancels the rest."""

    def __init__(self, transcript: Transcript, cancel: Callable[[Request], None]) -> None:
        self._transcript, self._cancel = transcript, cancel
        self._inbox = Inbox(transcript.request)
        self._ready: deque[Delta] = deque()
        self._error: Exception | None = None

    @property
    def thinking(self) -> bool:
        return self._transcript.reader.thinking

    @property
    def reasoning_tokens(self) -> int:
        return self._transcript.reader.reasoning_tokens

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while not self._ready:
            if self._transcript.reply:
                raise StopIteration
            self._read()
        return self._ready.popleft()

    def result(self) -> Reply:
        """Waits for the whole reply."""
        while not self._transcript.reply:
            self._read()
        return self._transcript.reply

    def cancel(self) -> None:
        """Ends the reply within a step. What it has said so far remains its result."""
        self._cancel(self._transcript.request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def _read(self) -> None:
        if self._error:  # no more updates will come
            raise self._error
        update = self._inbox.get()
        self._error = update.error
        self._ready += self._transcript.read(update)
