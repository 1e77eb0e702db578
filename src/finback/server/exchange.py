"""One request for text, from its place in the queue to its last byte, streamed or not."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from finback.params import SamplingParams
from finback.server import limits, shapes
from finback.server.bodies import Body
from finback.server.errors import Json, as_api_error
from finback.server.job import Job
from finback.server.service import Service
from finback.text.prompt import Prompt
from finback.text.reply import Delta, Reply, Vote
from finback.text.transcript import Transcript

_KEEP_ALIVE_SECONDS = 5
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Choice(Protocol):
    """One sequence, as a route spells it."""

    transcript: Transcript

    def pieces(self, deltas: Sequence[Delta]) -> Iterator[Mapping[str, Any]]:
        """What a stream says after an update."""

    def whole(self, reply: Reply) -> Mapping[str, Any]: ...


class Exchange(Response, ABC):
    """All of the work happens while it is being sent, so that a client who leaves ends it."""

    id_prefix: str
    whole_object: str
    piece_object: str

    def __init__(self, service: Service, body: Body, prompts: int) -> None:
        super().__init__()
        self.llm, self._service, self._body = service.llm, service, body
        self._model, self._n, self._prompts = service.name(body.model), body.n or 1, prompts
        self._choices: Sequence[Choice] = ()
        self._client = ""  # which API key it came with

    @abstractmethod
    def prepare(self) -> Sequence[Choice]:
        """Called off the event loop, since tokenizing may take a while."""

    def transcripts(self, prompt: Prompt, params: SamplingParams) -> list[Transcript]:
        """The n sequences of a prompt. The first computes it for all."""
        if self._body.min_tokens:
            length = min(len(prompt.tokens), params.truncate_prompt_tokens or len(prompt.tokens))
            params = replace(params, min_length=length + self._body.min_tokens)
        salt = self._client + (params.cache_salt or "")  # every key's digest has one length
        return self.llm.requests.generations(prompt, replace(params, cache_salt=salt), self._n)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless_abandoned(self._answer(scope, receive, send), receive)
        finally:
            self._service.under_way.pop(self, None)
            scope["state"]["summary"] = self._summary()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        envelope = shapes.Envelope(
            id=f"{self.id_prefix}-{scope['state']['id']}",
            object=self.piece_object if self._body.stream else self.whole_object,
            created=int(time.time()),
            model=self._model,
        )
        self._client, given = scope["state"]["client"], vars(self._body)
        each = max(1, given["votes"] or 1) * self.llm.requests.beam_width(given["num_beams"])
        with self._service.admit(self._prompts * self._n * each) as engine:
            self._choices = await self._prepared()
            scope["state"]["end_turn"]()
            transcripts = [choice.transcript for choice in self._choices]
            self._service.under_way[self] = (self._client, envelope["id"]), transcripts
            with Job(engine, transcripts, self._service.metrics) as job:
                if self._body.stream:
                    return await self._stream(job, envelope, send)
                while job.unfinished:
                    await job.wait()
                    for _ in job.news():
                        pass
            response = await asyncio.to_thread(self._whole, envelope)
        return await response(scope, receive, send)

    async def _prepared(self) -> Sequence[Choice]:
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

    def _whole(self, envelope: shapes.Envelope) -> Response:
        choices = [c.whole(reply) for c, reply in zip(self._choices, self._replies, strict=True)]
        return Json({**envelope, "choices": choices, "usage": self._usage()})

    async def _stream(self, job: Job, envelope: shapes.Envelope, send: Send) -> None:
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
                    await write(await self._events(job, envelope, write), more=False)
                finally:
                    ticking.cancel()

    async def _events(
        self, job: Job, envelope: shapes.Envelope, write: Callable[[str], Awaitable[None]]
    ) -> str:
        """Writes them as they come, but for the last ones, which it returns."""
        events: list[str] = []
        try:
            while job.unfinished:
                await job.wait()
                for index, deltas in job.news():
                    choice = self._choices[index]
                    pieces = choice.pieces(deltas) if choice.transcript.begun else ()
                    events += (_event({**envelope, "choices": [piece]}) for piece in pieces)
                # A blank line keeps the stream alive; some load clients fail on a comment.
                await write("".join(events) or "\n")
                events.clear()
            if self._body.stream_options and self._body.stream_options.include_usage:
                events.append(_event({**envelope, "choices": [], "usage": self._usage()}))
        except Exception as error:
            events.append(_event(as_api_error(error).body))
        return "".join(events) + "data: [DONE]\n\n"

    @property
    def _replies(self) -> list[Reply]:
        return [reply for choice in self._choices if (reply := choice.transcript.reply)]

    def _usage(self) -> shapes.Usage:
        each = [reply.usage for reply in self._replies]
        prompt = sum(usage.prompt_tokens for usage in each[:: self._n])
        cached = sum(usage.cached_tokens for usage in each[:: self._n])
        completion = sum(usage.completion_tokens for usage in each)
        return shapes.Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            prompt_tokens_details={"cached_tokens": cached},
            completion_tokens_details={"reasoning_tokens": sum(u.reasoning_tokens for u in each)},
            prompt_cache_hit_tokens=cached,
            prompt_cache_miss_tokens=prompt - cached,
        )

    def _summary(self) -> str:
        transcripts = [choice.transcript for choice in self._choices]
        if not transcripts:
            return ""
        requests = [transcript.request for transcript in transcripts]
        prompts = requests[:: self._n]
        generated = sum(request.generated for each in transcripts for request in each.requests)
        reasons = {t.reply.finish_reason if t.reply else "abort" for t in transcripts}
        return (
            f" prompt={sum(request.prompt_length for request in prompts)}"
            f" cached={sum(request.cached_tokens or 0 for request in prompts)}"
            f" generated={generated}"
            f" finish={','.join(sorted(reasons))}"
        )


def vote_of(vote: Vote) -> shapes.Vote:
    return shapes.Vote(answer=vote.answer, share=vote.share, counts=dict(vote.counts))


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


def _event(data: Mapping[str, Any]) -> str:
    return f"data: {_encode(data)}\n\n"
