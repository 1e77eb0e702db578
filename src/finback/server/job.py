"""Passes a reply's events from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from finback.engine.request import Request
from finback.engine.status import Dispatcher
from finback.generation.events import End, Event, Failed, Token
from finback.generation.generation import Generation
from finback.server.metrics import ModelMetrics

_BACKLOG = 1024  # tokens that a client may lag behind, plus a few for each sequence


class Job:
    """The replies of one HTTP request. Leaving the `with` block cancels any that are unfinished."""

    def __init__(
        self, engine: Dispatcher, generations: Sequence[Generation], metrics: ModelMetrics
    ) -> None:
        self.unfinished, self.rounds = len(generations), 0
        self._engine, self._generations, self._metrics = engine, generations, metrics
        self._requests = [request for each in generations for request in each.requests]
        self._queue: deque[tuple[int, Sequence[Event]]] = deque()
        self._parked: deque[Request] = deque()
        self._unread_tokens, self._backlog = 0, _BACKLOG + 8 * len(self._requests)
        self._loop, self._ready, self._woken = asyncio.get_running_loop(), asyncio.Event(), False

    def __enter__(self) -> Self:
        for index, generation in enumerate(self._generations):
            generation.listen(partial(self._on_events, index))
        self._engine.submit(self._requests)
        return self

    def __exit__(self, *_: object) -> None:
        for request in self._requests:
            self._engine.cancel(request)
        for _reply in range(self.unfinished):
            self._metrics.ended(None)

    async def wait(self) -> None:
        """Waits until new events may have arrived."""
        await self._ready.wait()
        self.rounds += 1

    def wake(self) -> None:
        self._ready.set()

    def events(self) -> Iterator[tuple[int, list[Event]]]:
        """Yields each step's new events, with the index of their reply."""
        self._ready.clear()
        self._woken, self._unread_tokens = False, 0
        for _ in range(len(self._queue)):
            index, events = self._queue.popleft()
            for event in events:
                match event:
                    case Token():
                        self._metrics.token(event)
                    case End(reply):
                        self.unfinished -= 1
                        self._metrics.ended(reply)
                    case Failed(error):
                        raise error
            yield index, [event for event in events if not isinstance(event, Token)]
        while self._parked:
            self._engine.resume(self._parked.popleft())

    def _on_events(self, index: int, events: Sequence[Event]) -> None:
        """Queues a step's events, and pauses a reply whose client lags. Runs on the engine's
        thread."""
        for event in events:
            if isinstance(event, Token):
                self._unread_tokens += 1
                if self._unread_tokens > self._backlog:
                    self._engine.park(event.request)
                    self._parked.append(event.request)
        self._queue.append((index, events))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ready.set)
