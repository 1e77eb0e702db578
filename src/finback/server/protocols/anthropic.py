"""Anthropic's Messages: POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from finback.errors import InputError, PromptTooLongError
from finback.generation.generation import Generation
from finback.server import limits
from finback.server.errors import ApiError
from finback.server.protocols.openai.bodies import ChatBody
from finback.server.protocols.translated import (
    Block,
    Json,
    Open,
    TranslatedResponse,
    as_object,
    chat_body,
    only_text,
    server_event,
)
from finback.server.service import Current

router = APIRouter()

# Claude Code begins its system prompt with this line, which changes and would defeat the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNATURE = "finback"  # clients send a thought back only if it has one; none is checked
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING_SWITCHES = ("thinking", "think", "think_budget", "reasoning_effort", "enable_thinking")


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(BaseModel):
    type: str
    text: str = ""


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_blocks)]


class ContentBlock(TextBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default={})
    tool_use_id: str = ""
    content: TextBlocks | None = None
    is_error: bool | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_blocks)]


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    definition: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Open):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Is 221 prime?"}]}]
        }
    )

    model: str | None = None
    messages: list[Turn] = Field(max_length=limits.MESSAGES, fail_fast=True)
    system: TextBlocks | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    thinking: Json | None = Field(None, description="Without it, the model does not think.")
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As output_config.format.")

    def as_chat(self) -> ChatBody:
        blocks = (TextBlock(type=b.type, text=_BILLING.sub("", b.text)) for b in self.system or ())
        messages = (
            [{"role": "system", "content": text}] if (text := _text(list(blocks), "system")) else []
        )
        output, choice = self.output_config or OutputConfig(), self.tool_choice
        form, extra = output.format or self.output_format, self.model_extra or {}
        think = None
        if not (self.thinking or output.effort or any(map(extra.__contains__, _THINKING_SWITCHES))):
            think = "off"
        elif (self.thinking or {}).get("display") == "omitted":
            think = "hide"
        return chat_body(
            self,
            model=self.model,
            messages=messages + [message for turn in self.messages for message in _messages(turn)],
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            think=think,
            thinking=self.thinking,
            reasoning_effort=output.effort,
            json_schema=form and form.definition,
            tools=self.tools and list(map(_tool, self.tools)),
            tool_choice=choice and _CHOICES.get(choice.type, {"name": choice.name}),
            parallel_tool_calls=choice and not choice.disable_parallel_tool_use,
        )


def _text(blocks: Sequence[TextBlock], param: str = "messages") -> str:
    for block in blocks:
        if block.type != "text":
            raise only_text(block.type, param)
    return "\n\n".join(block.text for block in blocks if block.text)


def _messages(turn: Turn) -> Iterator[Json]:
    def of(*kinds: str) -> list[ContentBlock]:
        return [block for block in turn.content if block.type in kinds]

    for result in (results := of("tool_result")):
        text = "Error: " * bool(result.is_error) + _text(result.content or [])
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    others = ("tool_result", "tool_use", "thinking", "redacted_thinking")
    text = _text([block for block in turn.content if block.type not in others])
    if text or not results:
        yield {
            "role": turn.role,
            "content": text,
            "reasoning_content": "\n\n".join(block.thinking for block in of("thinking")),
            "tool_calls": [
                {"id": b.id, "name": b.name, "arguments": b.input} for b in of("tool_use")
            ],
        }


def _tool(tool: Json) -> Json:
    """Without its hints on caching, which move from turn to turn."""
    if "input_schema" not in tool:
        raise InputError(
            f"The tool {tool.get('name')!r:.60} has no input_schema. "
            "Anthropic's own tools are not here.",
            "tools",
        )
    return {
        key: tool[key] for key in ("name", "description", "input_schema", "strict") if key in tool
    }


@router.post(
    "/v1/messages", response_model=Json, responses={200: {"content": {"text/event-stream": {}}}}
)
async def messages(body: MessagesBody, service: Current) -> Response:
    """Anthropic's Messages."""
    return _Message(service, await asyncio.to_thread(body.as_chat), streams=bool(body.stream))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, service: Current) -> dict[str, int]:
    """The length of the prompt that /v1/messages would make of this."""
    chat = await asyncio.to_thread(body.as_chat)
    async with service.use(await service.offer(body.model)) as instance:
        prompter = instance.llm.prompter
        prompt = await asyncio.to_thread(prompter.prompt, chat.messages, chat.params())
    return {"input_tokens": len(prompt.tokens)}


class _Message(TranslatedResponse):
    id_prefix = "msg"

    def prepare(self) -> Sequence[Generation]:
        try:
            return super().prepare()
        except PromptTooLongError as error:  # in the words by which Claude Code knows it
            raise ApiError(
                400, f"prompt is too long: {error.length} tokens > {error.most} maximum"
            ) from None

    def document(self) -> Json:
        return self._envelope() | {
            "content": list(map(_content, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def first_chunk(self) -> str:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return server_event({"type": "message_start", "message": self._envelope() | empty})

    def idle_chunk(self) -> str:
        return server_event({"type": "ping"})

    def opened(self, block: Block) -> Iterator[str]:
        yield server_event(
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        )

    def grown(self, block: Block, piece: str) -> Iterator[str]:
        kind, key = {
            "reasoning": ("thinking",) * 2,
            "text": ("text",) * 2,
            "call": ("input_json", "partial_json"),
        }[block.kind]
        yield _delta(block, {"type": f"{kind}_delta", key: piece})

    def closed(self, block: Block) -> Iterator[str]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield server_event({"type": "content_block_stop", "index": block.index})

    def last_chunk(self, error: ApiError | None) -> str:
        if error:
            return server_event(error.anthropic)
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return server_event(ending) + server_event({"type": "message_stop"})

    def _envelope(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model}

    def _ending(self) -> Json:
        assert self.end
        reply, stop = self.end.reply, self.end.stop if self.end.stop in self.params.stops else None
        reason = {"tool_calls": "tool_use", "length": "max_tokens"}.get(reply.finish_reason)
        if reason == "max_tokens" and reply.usage.total_tokens >= self.llm.context:
            reason = "model_context_window_exceeded"
        return {
            "stop_reason": reason or ("stop_sequence" if stop else "end_turn"),
            "stop_sequence": stop,
        }

    def _usage(self) -> Json:
        assert self.end
        usage = self.end.reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": as_object(block.text)}


def _delta(block: Block, delta: Json) -> str:
    return server_event({"type": "content_block_delta", "index": block.index, "delta": delta})
