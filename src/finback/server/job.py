"""The bridge from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from finback.engine.engine import Engine
from finback.engine.request import Request, Update
from finback.server.metrics import Metrics
from finback.text.reply import Delta, Transcript

_BACKLOG = 1024  # updates that a reader may lag behind, beside a few for each sequence


class Job:
    """The sequences of one HTTP request. Leaving it cancels what is left of them."""

    def __init__(self, engine: Engine, transcripts: Sequence[Transcript], metrics: Metrics) -> None:
        self.unfinished = len(transcripts)
        self._engine, self._transcripts, self._metrics = engine, transcripts, metrics
        self._updates: deque[tuple[int, Update]] = deque()
        self._parked: deque[Request] = deque()
        self._backlog = _BACKLOG + 8 * len(transcripts)
        self._last_token: dict[int, float] = {}
        self._loop, self._news, self._told = asyncio.get_running_loop(), asyncio.Event(), False

    def __enter__(self) -> Self:
        for index, transcript in enumerate(self._transcripts):
            transcript.request.listener = partial(self._hear, index)
        self._engine.submit(transcript.request for transcript in self._transcripts)
        return self

    def __exit__(self, *_: object) -> None:
        for transcript in self._transcripts:
            transcript.request.listener = _ignore  # or a cycle would keep all this alive
            if transcript.reply is None:
                self._engine.cancel(transcript.request)
                self._metrics.ended(None)

    async def wait(self, seconds: float | None = None) -> None:
        """Until there may be news."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()

    def news(self) -> Iterator[tuple[int, list[Delta]]]:
        """For each update that has come, the index of its sequence and the text that it adds."""
        self._news.clear()
        self._told = False
        for _ in range(len(self._updates)):
            index, update = self._updates.popleft()
            deltas = self._transcripts[index].read(update)
            self._count(index, update)
            yield index, deltas
        while self._parked:
            self._engine.resume(self._parked.popleft())

    def _hear(self, index: int, update: Update) -> None:
        """On the engine's thread."""
        if len(self._updates) > self._backlog and not update.of_prompt:
            self._engine.park(request := self._transcripts[index].request)
            self._parked.append(request)
        self._updates.append((index, update))
        if not self._told:
            self._told = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    def _count(self, index: int, update: Update) -> None:
        transcript = self._transcripts[index]
        if update.drawn and not update.of_prompt:
            if index in self._last_token:
                self._metrics.later_token(update.time - self._last_token[index])
            else:
                self._metrics.first_token(transcript.request, update.time)
            self._last_token[index] = update.time
        if transcript.reply:
            self.unfinished -= 1
            self._metrics.ended(transcript.reply)


def _ignore(_: Update) -> None:
    pass
