"""Waiting, on another thread, for what the engine reports."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from finback.engine.request import Request, Update
from finback.errors import FinbackError
from finback.runners.base import SamplerOutput

T = TypeVar("T")


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self._queue: SimpleQueue[T] = SimpleQueue()
        self.put = self._queue.put

    def get(self) -> T:
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=0.2)  # Windows delivers Ctrl-C only between waits


class OutputInbox(Inbox[Update]):
    """For a request whose tokens or logits are wanted, and no text."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        request.listener = self.put

    def get_output(self) -> SamplerOutput:
        if (update := self.get()).sampled is None:
            raise update.error or FinbackError("The request was cancelled.")
        return update.sampled

    def wait_for_end(self) -> None:
        while not (update := self.get()).finish_reason:
            pass
        if update.error:
            raise update.error
