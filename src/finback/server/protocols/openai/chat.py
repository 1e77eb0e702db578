"""POST /v1/chat/completions"""

from collections.abc import Iterator, Sequence
from typing import cast

from fastapi import APIRouter, Request, Response

from finback.chat.messages import CallDelta
from finback.generation.events import Delta, Event, Start
from finback.generation.generation import Generation
from finback.generation.reply import Reply
from finback.runners.base import Logprobs
from finback.server.errors import ApiError
from finback.server.protocols.openai import logprobs
from finback.server.protocols.openai.bodies import ChatBody
from finback.server.protocols.openai.response import OpenAiResponse, reply_in, vote_of
from finback.server.protocols.openai.shapes import (
    Call,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    Message,
)
from finback.server.service import Current, Service
from finback.tokenizer.tokenizer import Tokenizer

router = APIRouter()

_REASONING_FIELDS = ("reasoning_content", "reasoning")


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def chat_completion(body: ChatBody, service: Current) -> Response:
    """Answers the last message, or continues it if it is the assistant's."""
    return _Chat(service, body)


@router.post("/chat/completions/{id}/answer_now", status_code=204)
async def answer_now(id: str, request: Request, service: Current) -> None:
    """Closes the thought of a completion that is under way, so that the model answers."""
    wanted = (request.state.client, id)
    generations = [t for name, own in service.under_way.values() if name == wanted for t in own]
    if not generations:
        raise ApiError(404, "No completion with this id is under way.", code="not_found")
    for generation in generations:
        generation.answer_now()


class _Choice:
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        reasoning_fields: Sequence[str],
    ) -> None:
        self._reasoning_fields = reasoning_fields
        self.generation, self._index, self._tokenizer = generation, index, tokenizer

    def pieces(self, events: Sequence[Event]) -> Iterator[ChatChoice]:
        # The role is held back until the first token, since load testers time the first chunk.
        messages = [Message(role="assistant", content="") for e in events if isinstance(e, Start)]
        messages += [self._message(event) for event in events if isinstance(event, Delta)]
        scores, reply = self._logprobs(events), reply_in(events)
        if reply or (scores and not messages):
            messages.append(Message())
        for message in messages:
            last = message is messages[-1]
            choice = ChatChoice(
                index=self._index,
                delta=message,
                logprobs=scores if last else None,
                finish_reason=None,
            )
            yield _finished(choice, reply) if reply and last else choice

    def whole(self, events: Sequence[Event]) -> ChatChoice:
        reply, scores = reply_in(events), self._logprobs(events)
        assert reply
        message = Message(role="assistant", content=reply.text)
        message |= self._reasoning(reply.reasoning or None)
        if reply.tool_calls:
            message |= Message(content=reply.text or None, tool_calls=reply.message["tool_calls"])
        choice = ChatChoice(index=self._index, message=message, logprobs=scores, finish_reason=None)
        return _finished(choice, reply)

    def _message(self, delta: Delta) -> Message:
        if delta.call:
            return Message(tool_calls=[_call(delta.call)])
        return self._reasoning(delta.reasoning) if delta.reasoning else Message(content=delta.text)

    def _reasoning(self, text: str | None) -> Message:
        return cast(Message, dict.fromkeys(self._reasoning_fields, text))

    def _logprobs(self, events: Sequence[Event]) -> ChatLogprobs | None:
        entries = [event for event in events if isinstance(event, Logprobs)]
        return logprobs.for_chat(self._tokenizer, entries) if entries else None


def _finished(choice: ChatChoice, reply: Reply) -> ChatChoice:
    choice["finish_reason"] = reply.finish_reason
    if reply.thinking_ended:
        choice["thinking_ended"] = reply.thinking_ended
    if reply.vote:
        choice["vote"] = vote_of(reply.vote)
    return choice


def _call(piece: CallDelta) -> Call:
    call = Call(index=piece.index, function={"arguments": piece.arguments})
    if piece.id:
        call |= Call(id=piece.id, type="function", function={"name": piece.name, "arguments": ""})
    return call


class _Chat(OpenAiResponse):
    id_prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body, body.params(), prompts=1)
        self._messages = body.messages

    def choices(self) -> list[_Choice]:
        generations = self.generations(self.chat_prompt(self._messages), self.n)
        # Zed shows both fields, so it would show each token twice. Other clients read only one.
        fields = _REASONING_FIELDS[:1] if self.user_agent.startswith("Zed/") else _REASONING_FIELDS
        return [_Choice(i, each, self.llm.tokenizer, fields) for i, each in enumerate(generations)]
