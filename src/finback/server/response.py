"""One request for text, from its place in the queue to its last byte, in any protocol."""

import asyncio
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from finback.api import LLM
from finback.chat.prompt import Prompt
from finback.errors import InputError
from finback.generation.events import Event
from finback.generation.generation import Generation
from finback.options.sampling import SamplingParams
from finback.server import limits
from finback.server.errors import ApiError, Json, as_api_error
from finback.server.job import Job
from finback.server.service import Service

_KEEP_ALIVE_SECONDS = 5
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class GenerationResponse(Response, ABC):
    """A protocol fills in the abstract methods. All of the work happens while this is being sent,
    so that a client who leaves ends it."""

    id_prefix: str
    stream_type = b"text/event-stream; charset=utf-8"
    llm: LLM  # once it is loaded

    def __init__(
        self, service: Service, model: str | None, *, streams: bool, keep_alive: float | None = None
    ) -> None:
        super().__init__()
        self.id, self.model, self.created = "", model or "", time.time()
        self.client = ""  # which API key it came with
        self._service, self._streams, self._keep_alive = service, streams, keep_alive
        self._generations: Sequence[Generation] = ()

    @abstractmethod
    def sequences(self) -> int:
        """How many it will run at once, voters and beams included."""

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

    def first_chunk(self) -> str:
        return ""

    def idle_chunk(self) -> str:
        """What keeps a stream alive. Some load clients fail on a comment."""
        return "\n"

    def streams_refusal(self, error: Exception) -> bool:
        """Whether its clients look for this in a stream, though it is known before one begins."""
        return False

    def generations(
        self, prompt: Prompt, params: SamplingParams, count: int = 1, *, prompt_only: bool = False
    ) -> Sequence[Generation]:
        """They share cached prompts only with requests of the same API key."""
        salt = self.client + (params.cache_salt or "")  # every key's digest has one length
        params = replace(params, cache_salt=salt)
        return self.llm.requests.generations(prompt, params, count, prompt_only=prompt_only)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless_abandoned(self._answer(scope, receive, send), receive)
        finally:
            self._service.under_way.pop(self, None)
            scope["state"]["summary"] = self._summary()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.id, self.client = f"{self.id_prefix}-{scope['state']['id']}", scope["state"]["client"]
        offer, end_turn = await self._service.offer(self.model), scope["state"]["end_turn"]
        self.model = self.model or offer.names[0]
        async with self._service.use(offer, self._keep_alive, end_turn) as instance:
            self.llm = instance.llm
            try:
                with instance.admit(self.sequences()) as engine:
                    self._generations = await self._prepared()
                    end_turn()
                    self._service.under_way[self] = (self.client, self.id), self._generations
                    response = await self._generate(
                        Job(engine, self._generations, instance.metrics), send
                    )
            except InputError as error:
                if not (self._streams and self.streams_refusal(error)):
                    raise
                said = self.first_chunk() + self.last_chunk(as_api_error(error))
                response = Response(said, media_type=self.stream_type.decode())
        if response:
            await response(scope, receive, send)

    async def _generate(self, job: Job, send: Send) -> Response | None:
        """Streams it, or returns it."""
        with job:
            if self._streams:
                await self._stream(job, send)
                return None
            said = [list[Event]() for _ in self._generations]
            while job.unfinished:
                await job.wait()
                for index, events in job.events():
                    said[index] += events
        return await asyncio.to_thread(lambda: Json(self.whole(said)))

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

        headers = [(b"content-type", self.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.STALL_SECONDS) as stall:
                ticking = asyncio.create_task(keep_alive(stall))
                try:
                    await write(await self._events(job, write), more=False)
                finally:
                    ticking.cancel()

    async def _events(self, job: Job, write: Callable[[str], Awaitable[None]]) -> str:
        """Writes them as they come, but for the last ones, which it returns."""
        chunks, written = [self.first_chunk()], -math.inf
        try:
            while job.unfinished:
                await job.wait()
                for index, events in job.events():
                    chunks += self.chunks(index, events)
                text, chunks = "".join(chunks), []
                if text or time.monotonic() - written > _KEEP_ALIVE_SECONDS / 2:
                    written = time.monotonic()
                    await write(text or self.idle_chunk())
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
