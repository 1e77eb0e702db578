"""Waiting for what the engine says about a request."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self

from finback.engine.request import Request, Update
from finback.errors import FinbackError
from finback.runners.base import Drawn
from finback.text.reply import Delta, Reply
from finback.text.transcript import Transcript


class Inbox:
    def __init__(self, *requests: Request) -> None:
        self._updates: SimpleQueue[tuple[Update, int]] = SimpleQueue()
        for index, request in enumerate(requests):
            request.listener = partial(_put, self._updates, index)

    def get(self) -> tuple[Update, int]:
        """With the index of its request."""
        while True:
            with suppress(Empty):
                return self._updates.get(timeout=0.2)  # Windows delivers Ctrl-C only between waits

    def get_drawn(self) -> Drawn:
        update, _ = self.get()
        if update.drawn is None:
            raise update.error or FinbackError("The request was cancelled.")
        return update.drawn


def _put(updates: SimpleQueue[tuple[Update, int]], index: int, update: Update) -> None:
    updates.put((update, index))


class Stream:
    """A reply's deltas as they come. Leaving it, or dropping it, cancels the rest."""

    def __init__(self, transcript: Transcript, cancel: Callable[[Request], None]) -> None:
        self._transcript, self._cancel = transcript, cancel
        self._inbox = Inbox(*transcript.requests)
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

    def answer_now(self) -> None:
        """Closes the thought within a step, so that the model answers. From any thread."""
        self._transcript.answer_now()

    def cancel(self) -> None:
        """Ends the reply within a step. What it has said so far remains its result."""
        for request in self._transcript.requests:
            self._cancel(request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def _read(self) -> None:
        if self._error:  # no more updates will come
            raise self._error
        update, index = self._inbox.get()
        self._error = update.error
        self._ready += self._transcript.read(update, index)
