"""Sends the requests, and notes when each piece of each reply comes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from finback.bench.endpoint import CHAT, COMPLETIONS, Endpoint, RequestError, parse_reply
from finback.bench.serving.options import Target
from finback.bench.serving.workload import Job


@dataclass
class Record:
    """The timings and the outcome of one request."""

    input_tokens: int
    # When each chunk with a choice came, relative to the send.
    times: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    output_tokens: int | None = None  # by the server's count, if it gave one
    cached_tokens: int = 0
    error: RequestError | None = None


class Client:
    def __init__(self, endpoint: Endpoint, target: Target, model: str, ignore_eos: bool) -> None:
        self._endpoint, self._chat = endpoint, target.chat
        self._url = endpoint.url(target.endpoint or (CHAT if target.chat else COMPLETIONS))
        self._body = {"model": model, "temperature": 0.0, "stream": True}
        self._body["stream_options"] = {"include_usage": True}
        if ignore_eos:  # an extension, which some servers refuse
            self._body["ignore_eos"] = True

    async def run(
        self, jobs: Sequence[Job], concurrency: int | None, advance: Callable[[int], None]
    ) -> tuple[list[Record], float]:
        """Sends the jobs, and returns each one's record and the total time in seconds."""
        slots, start = asyncio.Semaphore(concurrency or len(jobs)), time.perf_counter()

        async def in_turn(job: Job) -> Record:
            await asyncio.sleep(max(0.0, start + job.arrival - time.perf_counter()))
            async with slots:
                record = await self.send(job)
            advance(1)
            return record

        records = await asyncio.gather(*map(in_turn, jobs))
        return records, time.perf_counter() - start

    async def send(self, job: Job) -> Record:
        body = self._body | {"max_tokens": job.max_tokens}
        if self._chat:
            body["messages"] = [{"role": "user", "content": job.prompt}]
        else:
            body["prompt"] = job.prompt
        record = Record(job.input_tokens)
        try:
            await self._stream(body, record)
        except RequestError as error:
            record.error = error
        return record

    async def _stream(self, body: dict[str, Any], record: Record) -> None:
        sent, ended = time.perf_counter(), False
        async with self._endpoint.request(self._url, body) as response:
            async for line in response.content:
                now = time.perf_counter() - sent
                name, _, data = line.strip().partition(b":")
                if data.strip() == b"[DONE]":
                    ended = True
                elif name == b"data" and data:
                    ended |= _note(parse_reply(data), now, record)
        if not record.times:
            raise RequestError("The reply was not a stream of choices.")
        if not ended:
            raise RequestError("The stream broke off before its end.")


def _note(chunk: dict[str, Any], now: float, record: Record) -> bool:
    """Adds a chunk to the record, and returns whether the chunk ends the reply."""
    try:
        if usage := chunk.get("usage"):
            record.output_tokens = int(usage["completion_tokens"])
            details = usage.get("prompt_tokens_details") or {}
            record.cached_tokens = int(details.get("cached_tokens") or 0)
        if not chunk.get("choices"):
            return False
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        record.pieces.append(thought + (delta.get("content") or choice.get("text") or ""))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise RequestError("A chunk does not have OpenAI's shape.") from None
    record.times.append(now)
    return choice.get("finish_reason") is not None
