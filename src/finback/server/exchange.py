"""One request for text, from its place in the queue to its last byte, streamed or not."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Mapping, Sequence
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
from finback.text.reply import Delta, Reply, Transcript

_KEEP_ALIVE_SECONDS = 5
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

    @abstractmethod
    def prepare(self) -> Sequence[Choice]:
        """Called off the event loop, since tokenizing may take a while."""

    def transcripts(self, prompt: Prompt, params: SamplingParams) -> list[Transcript]:
        """The n sequences of a prompt. The first computes it for all."""
        if self._body.min_tokens:
            length = min(len(prompt.tokens), params.truncate_prompt_tokens or len(prompt.tokens))
            params = replace(params, min_length=length + self._body.min_tokens)
        seeds = [None if params.seed is None else params.seed + i for i in range(self._n)]
        made = [self.llm.requests.generation(prompt, replace(params, seed=s)) for s in seeds]
        for follower in made[1:]:
            follower.request.leader = made[0].request
        return made

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless_abandoned(self._answer(scope, receive, send), receive)
        finally:
            scope["state"]["summary"] = self._summary()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        envelope = shapes.Envelope(
            id=f"{self.id_prefix}-{scope['state']['id']}",
            object=self.piece_object if self._body.stream else self.whole_object,
            created=int(time.time()),
            model=self._model,
        )
        with self._service.admit(self._prompts * self._n) as engine:
            self._choices = await asyncio.to_thread(self.prepare)
            transcripts = [choice.transcript for choice in self._choices]
            with Job(engine, transcripts, self._service.metrics) as job:
                if self._body.stream:
                    return await self._stream(job, envelope, send)
                while job.unfinished:
                    await job.wait()
                    for _ in job.news():
                        pass
            response = await asyncio.to_thread(self._whole, envelope)
        return await response(scope, receive, send)

    def _whole(self, envelope: shapes.Envelope) -> Response:
        choices = [c.whole(reply) for c, reply in zip(self._choices, self._replies, strict=True)]
        return Json({**envelope, "choices": choices, "usage": self._usage()})

    async def _stream(self, job: Job, envelope: shapes.Envelope, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            async with asyncio.timeout(limits.STALL_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events: list[str] = []
        try:
            while job.unfinished:
                await job.wait(_KEEP_ALIVE_SECONDS)
                for index, deltas in job.news():
                    pieces = self._choices[index].pieces(deltas)
                    events += (_event({**envelope, "choices": [piece]}) for piece in pieces)
                # A blank line keeps the stream alive; some load clients fail on a comment.
                await write("".join(events) or "\n")
                events.clear()
            if self._body.stream_options and self._body.stream_options.include_usage:
                events.append(_event({**envelope, "choices": [], "usage": self._usage()}))
        except TimeoutError:
            return
        except Exception as error:
            events.append(_event(as_api_error(error).body))
        await write("".join(events) + "data: [DONE]\n\n", more=False)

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
        reasons = {t.reply.finish_reason if t.reply else "abort" for t in transcripts}
        return (
            f" prompt={sum(request.prompt_length for request in prompts)}"
            f" cached={sum(request.cached_tokens or 0 for request in prompts)}"
            f" generated={sum(request.generated for request in requests)}"
            f" finish={','.join(sorted(reasons))}"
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


def _event(data: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
