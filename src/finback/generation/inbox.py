"""Waiting, on another thread, for what the engine reports."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from finback.engine.request import Request, Update
from finback.errors import FinbackError
from finback.generation.events import End, Event, Failed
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


class EventInbox:
    """A reader who waits for the end sleeps until then: each waking takes the engine's GIL."""

    def __init__(self) -> None:
        self._events, self._wakes, self._until_end = deque[Event](), Inbox[None](), False

    def put(self, events: Sequence[Event]) -> None:
        self._events.extend(events)
        if not self._until_end or isinstance(events[-1], End | Failed):
            self._wakes.put(None)

    def take(self, *, until_end: bool) -> Iterator[Event]:
        """Waits if none has come. It may still give none."""
        self._until_end = until_end
        if not self._events:
            self._wakes.get()
        while self._events:
            yield self._events.popleft()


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
