"""One request for text, from its place in the queue to its last byte, in any protocol."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from finback.chat.prompt import Prompt
from finback.generation.events import Event
from finback.generation.generation import Generation
from finback.options.sampling import SamplingParams
from finback.server import limits
from finback.server.errors import ApiError, Json, as_api_error
from finback.server.job import Job
from finback.server.service import Service

_KEEP_ALIVE_SECONDS = 5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response, ABC):
    """A protocol fills in the abstract methods. All of the work happens while this is being sent,
    so that a client who leaves ends it."""

    id_prefix: str

    def __init__(self, service: Service, *, sequences: int, streams: bool) -> None:
        """`sequences` is how many it will run at once, voters and beams included."""
        super().__init__()
        self.llm, self.id = service.llm, ""
        self._service, self._sequences, self._streams = service, sequences, streams
        self._generations: Sequence[Generation] = ()
        self._client = ""  # which API key it came with

    @abstractmethod
    def prepare(self) -> Sequence[Generation]:
        """Called off the event loop, since tokenizing may take a while."""

    @abstractmethod
    def whole(self, events: Sequence[Sequence[Event]]) -> Mapping[str, Any]:
        """The body of a response that is not streamed, from all the events of each reply."""

    @abstractmethod
    def chunks(self, index: int, events: Sequence[Event]) -> Iterable[str]:
        """What a stream says of one step of a reply."""

    @abstractmethod
    def last_chunk(self, error: ApiError | None) -> str: ...

    def generations(
        self, prompt: Prompt, params: SamplingParams, count: int = 1, *, prompt_only: bool = False
    ) -> Sequence[Generation]:
        """They share cached prompts only with requests of the same API key."""
        salt = self._client + (params.cache_salt or "")  # every key's digest has one length
        params = replace(params, cache_salt=salt)
        return self.llm.requests.generations(prompt, params, count, prompt_only=prompt_only)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless_abandoned(self._answer(scope, receive, send), receive)
        finally:
            self._service.under_way.pop(self, None)
            scope["state"]["summary"] = self._summary()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.id, self._client = f"{self.id_prefix}-{scope['state']['id']}", scope["state"]["client"]
        with self._service.admit(self._sequences) as engine:
            self._generations = generations = await self._prepared()
            scope["state"]["end_turn"]()
            self._service.under_way[self] = (self._client, self.id), generations
            with Job(engine, generations, self._service.metrics) as job:
                if self._streams:
                    return await self._stream(job, send)
                said = [list[Event]() for _ in generations]
                while job.unfinished:
                    await job.wait()
                    for index, events in job.events():
                        said[index] += events
            response = await asyncio.to_thread(lambda: Json(self.whole(said)))
        return await response(scope, receive, send)

    async def _prepared(self) -> Sequence[Generation]:
        """A thread cannot be stopped, so a request keeps its place and its turn until it ends."""
        await asyncio.sleep(0)  # a client that has left already is noticed here
        preparing = asyncio.create_task(asyncio.to_thread(self.prepare))
        try:
            return await asyncio.shield(preparing)
        except asyncio.CancelledError:
            await asyncio.gather(preparing, return_exceptions=True)
            raise
        finally:
            del preparing  # its error's traceback leads back here, and would keep the prompt alive

    async def _stream(self, job: Job, send: Send) -> None:
        """What is done for each token takes a core from the model, so no timer is set for one."""

        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive(stall: asyncio.Timeout) -> None:
            while True:
                rounds = job.rounds
                job.wake()
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if job.rounds > rounds:  # so the last write has gone through
                    stall.reschedule(asyncio.get_running_loop().time() + limits.STALL_SECONDS)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.STALL_SECONDS) as stall:
                ticking = asyncio.create_task(keep_alive(stall))
                try:
                    await write(await self._events(job, write), more=False)
                finally:
                    ticking.cancel()

    async def _events(self, job: Job, write: Callable[[str], Awaitable[None]]) -> str:
        """Writes them as they come, but for the last ones, which it returns."""
        chunks: list[str] = []
        try:
            while job.unfinished:
                await job.wait()
                for index, events in job.events():
                    chunks += self.chunks(index, events)
                # A blank line keeps the stream alive; some load clients fail on a comment.
                await write("".join(chunks) or "\n")
                chunks.clear()
        except Exception as error:
            return "".join(chunks) + self.last_chunk(as_api_error(error))
        return self.last_chunk(None)

    def _summary(self) -> str:
        if not (generations := self._generations):
            return ""
        prompts = [each.usage for each in generations if not each.requests[0].leader]
        reasons = {each.reply.finish_reason if each.reply else "abort" for each in generations}
        made = sum((each.reply or each).usage.completion_tokens for each in generations)
        return (
            f" prompt={sum(usage.prompt_tokens for usage in prompts)}"
            f" cached={sum(usage.cached_tokens for usage in prompts)}"
            f" generated={made} finish={','.join(sorted(reasons))}"
        )


async def _unless_abandoned(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await working
    except asyncio.CancelledError:
        if not watching.done():
            raise
    finally:
        watching.cancel()
