"""The bridge from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from finback.engine.request import Request, Update
from finback.engine.status import Dispatcher
from finback.server.metrics import Metrics
from finback.text.reply import Delta
from finback.text.transcript import Transcript

_BACKLOG = 1024  # updates that a reader may lag behind, beside a few for each sequence


class Job:
    """The sequences of one HTTP request. Leaving it cancels what is left of them."""

    def __init__(
        self, engine: Dispatcher, transcripts: Sequence[Transcript], metrics: Metrics
    ) -> None:
        self.unfinished, self.rounds = len(transcripts), 0
        self._engine, self._transcripts, self._metrics = engine, transcripts, metrics
        # Each with the index of its transcript, and its own among that one's requests.
        self._requests = [
            (request, index, own)
            for index, transcript in enumerate(transcripts)
            for own, request in enumerate(transcript.requests)
        ]
        self._updates: deque[tuple[int, Update]] = deque()
        self._parked: deque[Request] = deque()
        self._backlog = _BACKLOG + 8 * len(self._requests)
        self._last_token: dict[int, float] = {}
        self._loop, self._news, self._told = asyncio.get_running_loop(), asyncio.Event(), False

    def __enter__(self) -> Self:
        for number, (request, _, _) in enumerate(self._requests):
            request.listener = partial(self._hear, number)
        self._engine.submit(request for request, _, _ in self._requests)
        return self

    def __exit__(self, *_: object) -> None:
        for request, _index, _own in self._requests:
            request.listener = _ignore  # or a cycle would keep all this alive
            self._engine.cancel(request)
        for _transcript in range(self.unfinished):
            self._metrics.ended(None)

    async def wait(self) -> None:
        """Until there may be news."""
        await self._news.wait()
        self.rounds += 1

    def wake(self) -> None:
        self._news.set()

    def news(self) -> Iterator[tuple[int, list[Delta]]]:
        """For each update that has come, the index of its sequence and the text that it adds."""
        self._news.clear()
        self._told = False
        for _ in range(len(self._updates)):
            number, update = self._updates.popleft()
            _request, index, own = self._requests[number]
            deltas = self._transcripts[index].read(update, own)
            self._count(number, update)
            yield index, deltas
        while self._parked:
            self._engine.resume(self._parked.popleft())

    def _hear(self, number: int, update: Update) -> None:
        """On the engine's thread."""
        if len(self._updates) > self._backlog and not update.of_prompt:
            self._engine.park(request := self._requests[number][0])
            self._parked.append(request)
        self._updates.append((number, update))
        if not self._told:
            self._told = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    def _count(self, number: int, update: Update) -> None:
        request, index, _ = self._requests[number]
        if update.drawn and not update.of_prompt:
            if number in self._last_token:
                self._metrics.later_token(update.time - self._last_token[number])
            else:
                self._metrics.first_token(request, update.time)
            self._last_token[number] = update.time
        if reply := self._transcripts[index].reply:
            self.unfinished -= 1
            self._metrics.ended(reply)


def _ignore(_: Update) -> None:
    pass
