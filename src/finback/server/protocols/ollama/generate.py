"""POST /api/chat and /api/generate"""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, ConfigDict, Field

from finback.chat.messages import Message, read_messages
from finback.chat.prompt import Prompt
from finback.errors import InputError
from finback.generation.events import Event
from finback.generation.generation import Generation
from finback.options.foreign.llama_cpp import USUAL_WINDOW
from finback.runners.base import Logprobs
from finback.server.errors import ApiError
from finback.server.errors import Json as JsonResponse
from finback.server.protocols.openai import logprobs
from finback.server.protocols.openai.bodies import Ids, Messages, unsupported
from finback.server.protocols.translated import (
    Block,
    Chat,
    Json,
    Open,
    TranslatedResponse,
    as_object,
    chat_params,
)
from finback.server.response import encode
from finback.server.service import Client, Current, Service

router = APIRouter()

NDJSON = "application/x-ndjson"
_UNITS = {"ns": 1e-9, "us": 1e-6, "\xb5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"(\d{{1,12}}(?:\.\d{{1,12}})?)({'|'.join(_UNITS)}|\Z)"


def _seconds(given: Any) -> Any:
    """Converts a duration in Go's form, such as 1h30m, to seconds."""
    if not isinstance(given, str):
        return given
    if not re.fullmatch(rf"[-+]?(?:{_AMOUNT}){{1,6}}", given):
        raise ValueError('should be seconds, or a duration such as "5m"')
    seconds = sum(
        float(amount) * _UNITS[unit or "s"] for amount, unit in re.findall(_AMOUNT, given)
    )
    return -seconds if given.startswith("-") else seconds


KeepAlive = Annotated[float, BeforeValidator(_seconds), Field(le=1e9)]


class _Body(Open):
    model: str | None = None
    stream: bool | None = Field(None, description="Default: true.")
    think: bool | str | None = None
    format: Json | Annotated[str, Field(pattern="^(json)?$")] | None = None
    options: Json | None = None
    keep_alive: KeepAlive | None = None
    truncate: bool | None = Field(None, description="True leaves out the oldest turns if need be.")

    def as_chat(self, messages: Sequence[Message]) -> Chat:
        options = dict(self.options or {})
        if options.get("seed") == -1:
            del options["seed"]
        if options.get("presence_penalty") or options.get("frequency_penalty"):
            options.setdefault("repeat_last_n", USUAL_WINDOW)
        form = {"type": "object"} if self.format == "json" else self.format or None
        params = chat_params((self.model_extra or {}) | options, think=self.think, json_schema=form)
        return Chat(self.model, messages, params, bool(self.truncate))


class OllamaChat(_Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Is 221 prime?"}]}]
        }
    )

    messages: Messages | None = None


class OllamaGenerate(_Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Is 221 prime?"}]})

    prompt: str | None = None
    system: str | None = None
    raw: bool | None = Field(None, description="True applies no template.")
    context: Ids | None = Field(None, description="From an earlier reply, to go on from that.")


_streamed: dict[int | str, Json] = {200: {"content": {NDJSON: {}}}}


@router.post("/api/chat", response_model=Json, responses=_streamed)
async def chat(body: OllamaChat, service: Current, client: Client) -> Response:
    """Ollama's chat. With no messages, it only loads or unloads the model."""
    if not body.messages:
        return await _load(body, service, client, {"message": {"role": "assistant", "content": ""}})
    messages = await asyncio.to_thread(read_messages, [{"content": "", **m} for m in body.messages])
    return _Chat(service, body, messages)


@router.post("/api/generate", response_model=Json, responses=_streamed)
async def generate(body: OllamaGenerate, service: Current, client: Client) -> Response:
    """Handles Ollama's /api/generate. A request with no prompt only loads or unloads the model."""
    extra = body.model_extra or {}
    for name in filter(extra.get, ("template", "suffix")):
        raise unsupported(name)
    if not body.prompt:
        return await _load(body, service, client, {"response": ""})
    if body.raw and (body.system or body.context):
        raise InputError("A raw prompt has no system or context. Write those into it.", "raw")
    system = [Message("system", body.system)] if body.system else []
    question = Message("user", body.prompt, attachments=("image",) * bool(extra.get("images")))
    return (_Raw if body.raw else _Generate)(service, body, read_messages([*system, question]))


async def _load(body: _Body, service: Service, client: str, empty: Json) -> Response:
    offer, unloads = await service.find(body.model, client), body.keep_alive == 0
    if unloads:
        service.manager.unload(offer)
    else:
        async with service.use(offer, body.keep_alive) as instance:
            instance.check_ready()
    done = {"done": True, "done_reason": "unload" if unloads else "load"}
    return JsonResponse(
        {
            "model": body.model or offer.names[0],
            "created_at": timestamp(time.time()),
            **empty,
            **done,
        }
    )


def as_line(document: Json) -> str:
    return encode(document) + "\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class _Chat(TranslatedResponse):
    id_prefix, stream_type = "ollama", NDJSON.encode()

    def __init__(self, service: Service, asked: _Body, messages: Sequence[Message]) -> None:
        streams = asked.stream is not False
        super().__init__(
            service, asked.as_chat(messages), streams=streams, keep_alive=asked.keep_alive
        )
        self._asked, self._loading = asked, 0.0
        self._logprobs: list[Logprobs] = []  # not yet sent in any line

    def prepare(self) -> Sequence[Generation]:
        self._loading = time.time() - self.created
        if self._asked.think and not self.llm.prompter.thinks:
            raise InputError(f"{self.model!r} does not support thinking.", "think")
        return super().prepare()

    def said(self, text: str = "", thinking: str = "", calls: Sequence[Block] = ()) -> Json:
        message: Json = {"role": "assistant", "content": text}
        message |= {"thinking": thinking} if thinking else {}
        return {
            "message": message | ({"tool_calls": list(map(self._call, calls))} if calls else {})
        }

    def document(self) -> Json:
        assert self.end
        calls = [block for block in self.blocks if block.kind == "call" and self._is_whole(block)]
        return (
            self._line(self.said(self.end.reply.text, self.end.reply.reasoning, calls))
            | self._ending()
        )

    def read(self, events: Sequence[Event]) -> Iterator[Iterable[str]]:
        self._logprobs += [event for event in events if isinstance(event, Logprobs)]
        return super().read(events)

    def idle_chunk(self) -> str:
        """Returns an empty message, since Ollama's clients fail on a blank line."""
        return as_line(self._line(self.said()))

    def opened(self, block: Block) -> Iterator[str]:
        return iter(())

    def grown(self, block: Block, piece: str) -> Iterator[str]:
        if block.kind != "call":
            said = self.said(piece) if block.kind == "text" else self.said(thinking=piece)
            yield as_line(self._line(said))

    def closed(self, block: Block) -> Iterator[str]:
        if block.kind == "call" and self._is_whole(block):
            yield as_line(self._line(self.said(calls=[block])))

    def last_chunk(self, error: ApiError | None) -> str:
        return as_line({"error": str(error)} if error else self._line(self.said()) | self._ending())

    def _is_whole(self, call: Block) -> bool:
        """Returns whether a call was finished. Ollama has no way to report partial arguments."""
        return not (
            self.end and self.end.reply.finish_reason == "length" and call is self.blocks[-1]
        )

    def _call(self, block: Block) -> Json:
        index = sum(earlier.kind == "call" for earlier in self.blocks[: block.index])
        return {
            "id": block.id,
            "function": {"index": index, "name": block.name, "arguments": as_object(block.text)},
        }

    def _line(self, said: Json) -> Json:
        """Returns a line of the response, with the logprobs that came since the last line."""
        line = {"model": self.model, "created_at": timestamp(time.time()), **said, "done": False}
        if self._logprobs:
            line["logprobs"] = logprobs.for_chat(self.llm.tokenizer, self._logprobs)["content"]
        self._logprobs = []
        return line

    def _ending(self) -> Json:
        assert self.end
        reply, first = self.end.reply, self.end.reply.timings.time_to_first_token or 0
        seconds = {
            "total_duration": time.time() - self.created,
            "load_duration": self._loading,
            "prompt_eval_duration": first,
            "eval_duration": reply.timings.total_time - first,
        }
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "eval_count": reply.usage.completion_tokens,
        } | {name: max(1, round(each * 1e9)) for name, each in seconds.items()}


class _Generate(_Chat):
    _asked: OllamaGenerate

    def prompt(self) -> Prompt:
        if not self._asked.context:
            return super().prompt()
        earlier = self.llm.requests.token_ids(self._asked.context, "context")
        # The template's text after an answer is the common suffix of two such prompts.
        prompt, other = (
            self.chat_prompt(
                [Message("user", "Hi"), Message("assistant", answer), *self.chat.messages]
            )
            for answer in ("Hello", "7")
        )
        pairs = zip(reversed(prompt.tokens), reversed(other.tokens), strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(prompt.tokens))
        return replace(prompt, tokens=earlier + prompt.tokens[-shared:])

    def said(self, text: str = "", thinking: str = "", calls: Sequence[Block] = ()) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _ending(self) -> Json:
        """Returns the response's final fields, with Ollama's `context` unless the prompt is raw.

        `context` holds the tokens of the prompt and the reply, without the reply's end token.
        """
        assert self.end
        reply, markers = self.end.reply.token_ids, self.llm.tokenizer.marker_texts
        has_end = self.end.reply.finish_reason == "stop" and reply and reply[-1] in markers
        context = [*self.prompt_tokens, *(reply[:-1] if has_end else reply)]
        return super()._ending() | ({"context": context} if self.is_chat else {})


class _Raw(_Generate):
    is_chat = False

    def prompt(self) -> Prompt:
        return self.llm.requests.raw_prompt(self.chat.messages[0].content)
