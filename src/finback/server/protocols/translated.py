"""What Responses, Messages and Ollama's routes share.

Each turns its request into the body of a chat completion, so that one set of limits and spellings
serves all, and reads its one reply as a run of blocks.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError

from finback.chat.prompt import Prompt
from finback.errors import InputError
from finback.generation.events import Delta, End, Event
from finback.generation.generation import Generation
from finback.server.protocols.openai.bodies import ChatBody
from finback.server.response import GenerationResponse, encode
from finback.server.service import Service

Json = dict[str, Any]


class Open(BaseModel):
    """Fields that it does not name are kept, and may be any of a chat completion's."""

    model_config = ConfigDict(extra="allow")


def chat_body(request: Open, **own: Any) -> ChatBody:
    given = (request.model_extra or {}) | {name: v for name, v in own.items() if v is not None}
    try:
        body = ChatBody.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError(
            [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        ) from None
    if body.n not in (None, 1):
        raise InputError("This route gives one reply. Leave n out.", "n")
    return body


def only_text(kind: object, param: str) -> InputError:
    return InputError(
        f"{param} holds {kind!r:.60}, but Finback's models read only text. Leave it out.", param
    )


def as_object(arguments: str) -> Json:
    """A call's arguments. Those that were cut short give an empty one."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(arguments), dict):
            return found
    return {}


def server_event(document: Json) -> str:
    return f"event: {document['type']}\ndata: {encode(document)}\n\n"


@dataclass
class Block:
    """A thought, a text, or a call."""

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
        self, service: Service, body: ChatBody, *, streams: bool, keep_alive: float | None = None
    ) -> None:
        super().__init__(service, body.model, streams=streams, keep_alive=keep_alive)
        self.chat, self.params = body, body.params()
        self.blocks: list[Block] = []
        self.prompt_tokens = 0
        self.end: End | None = None

    @abstractmethod
    def document(self) -> Json:
        """The whole reply, once it has ended."""

    @abstractmethod
    def opened(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Iterable[str]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[str]: ...

    def prompt(self) -> Prompt:
        return self.llm.prompter.prompt(self.chat.messages, self.params)

    def sequences(self) -> int:
        return self.chat.sequences(self.llm.requests)

    def prepare(self) -> Sequence[Generation]:
        [generation] = self.generations(self.prompt(), self.params)
        self.prompt_tokens = len(generation.prompt.tokens)
        return [generation]

    def whole(self, events: Sequence[Sequence[Event]]) -> Mapping[str, Any]:
        for _ in self.read(events[0]):
            pass
        return self.document()

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        return chain.from_iterable(self.read(events))

    def read(self, events: Sequence[Event]) -> Iterator[Iterable[str]]:
        """Builds the blocks. The chunks for each change are made only if a stream takes them."""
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
