"""Queues that carry the engine's reports to a caller who waits on another thread."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from finback.engine.request import Request, Update
from finback.errors import FinbackError
from finback.generation.events import End, Event, Failed, Token
from finback.runners.base import SamplerOutput

T = TypeVar("T")
_LAST = End | Failed


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self._queue: SimpleQueue[T] = SimpleQueue()
        self.put = self._queue.put

    def get(self) -> T:
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=0.2)  # Windows delivers Ctrl-C only between waits


class EventInbox:
    """A queue of a reply's events. A reader who waits for the end is not woken before it, since
    each wake-up takes the GIL from the engine."""

    def __init__(self) -> None:
        self._events, self._wakes, self._until_end = deque[Event](), Inbox[None](), False

    def put(self, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) is not Token:  # only the server's metrics read those
                self._events.append(event)
        if not self._until_end or isinstance(events[-1], _LAST):
            self._wakes.put(None)

    def take(self, *, until_end: bool) -> Iterator[Event]:
        """Yields the events that have come, after waiting if there are none. It may yield none."""
        self._until_end = until_end
        if not self._events:
            self._wakes.get()
        while self._events:
            yield self._events.popleft()


class OutputInbox:
    """Receives a request's sampled tokens or logits, for a caller who wants no text."""

    def __init__(self, request: Request) -> None:
        self._updates, self._outputs = Inbox[Update](), deque[SamplerOutput]()
        self._last: Update | None = None
        request.listener = self._updates.put

    def get_output(self) -> SamplerOutput:
        """Waits for the next output. Raises if the request ends without one."""
        while not self._outputs:
            if self._last:
                raise self._last.error or FinbackError("The request was cancelled.")
            self._receive()
        return self._outputs.popleft()

    def wait_for_end(self) -> None:
        while not self._last:
            self._receive()
        if self._last.error:
            raise self._last.error

    def _receive(self) -> None:
        update = self._updates.get()
        self._outputs += update.outputs
        self._last = update if update.finish_reason else None
