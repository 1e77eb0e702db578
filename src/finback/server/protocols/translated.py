"""The code that Responses, Messages and Ollama's routes share: a parsed chat, and its reply as
blocks."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError

from finback.chat.messages import Message, read_messages
from finback.chat.prompt import Prompt
from finback.chat.truncation import turns_to_drop, without_turns
from finback.errors import InputError
from finback.generation.events import Delta, End, Event
from finback.generation.generation import Generation
from finback.options import SamplingParams
from finback.server.protocols.openai.bodies import ChatOptions
from finback.server.response import GenerationResponse, encode
from finback.server.service import Service

Json = dict[str, Any]


class Open(BaseModel):
    """A request body that keeps unknown fields, so that it can take chat completion options."""

    model_config = ConfigDict(extra="allow")


class Chat(NamedTuple):
    model: str | None
    messages: Sequence[Message]
    params: SamplingParams
    truncates: bool = False  # whether the oldest turns may be left out to make room


def chat_params(extra: Mapping[str, Any] | None, **own: Any) -> SamplingParams:
    """Builds a request's `SamplingParams` from its protocol's fields and its `extra` fields."""
    given = {**(extra or {}), **{name: value for name, value in own.items() if value is not None}}
    try:
        options = ChatOptions.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError(
            [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        ) from None
    if options.n not in (None, 1):
        raise InputError("This route gives one reply. Leave n out.", "n")
    return options.params()


def as_object(arguments: str) -> Json:
    """Parses a call's arguments. Arguments that were cut short give an empty object."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(arguments), dict):
            return found
    return {}


def server_event(document: Json) -> str:
    return f"event: {document['type']}\ndata: {encode(document)}\n\n"


@dataclass
class Block:
    """One part of a reply: a thought, a text or a tool call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class TranslatedResponse(GenerationResponse):
    def __init__(
        self, service: Service, chat: Chat, *, streams: bool, keep_alive: float | None = None
    ) -> None:
        super().__init__(service, chat.model, chat.params, streams=streams, keep_alive=keep_alive)
        self.chat = chat
        self.blocks: list[Block] = []
        self.prompt_tokens: Sequence[int] = ()
        self.end: End | None = None

    @abstractmethod
    def document(self) -> Json:
        """Returns the whole response, once the reply has ended."""

    @abstractmethod
    def opened(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Iterable[str]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[str]: ...

    def prompt(self) -> Prompt:
        prompt = self.chat_prompt(self.chat.messages)
        if not self.chat.truncates or len(prompt.tokens) < self.llm.context:
            return prompt
        messages, context = read_messages(self.chat.messages), self.llm.context
        dropped = turns_to_drop(
            messages, lambda m: len(self.chat_prompt(m).tokens), context, self.params.max_tokens
        )
        return self.chat_prompt(without_turns(messages, dropped))

    def prepare(self) -> Sequence[Generation]:
        [generation] = self.generations(self.prompt())
        self.prompt_tokens = generation.prompt.tokens
        return [generation]

    def whole(self, events: Sequence[Sequence[Event]]) -> Mapping[str, Any]:
        for _ in self.read(events[0]):
            pass
        return self.document()

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        return chain.from_iterable(self.read(events))

    def read(self, events: Sequence[Event]) -> Iterator[Iterable[str]]:
        """Adds events to the blocks, and yields lazy chunks that only a streamed response
        consumes."""
        for event in events:
            if isinstance(event, Delta):
                yield from self._add(event)
            elif isinstance(event, End):
                self.end = event
                yield self.closed(self.blocks[-1]) if self.blocks else ()

    def _add(self, delta: Delta) -> Iterator[Iterable[str]]:
        call, last = delta.call, self.blocks[-1] if self.blocks else None
        block = Block(
            "call" if call else "reasoning" if delta.reasoning else "text", len(self.blocks)
        )
        if call:
            block.id, block.name = call.id, call.name
        if last and last.kind == block.kind and not block.id:
            block = last
        else:
            yield self.closed(last) if last else ()
            self.blocks.append(block)
            yield self.opened(block)
        if piece := call.arguments if call else delta.reasoning or delta.text:
            block.pieces.append(piece)
            yield self.grown(block, piece)
