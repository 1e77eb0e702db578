"""Parses a request of the Responses API into messages and options."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from finback.chat.messages import Message, ToolCall
from finback.errors import InputError
from finback.server import limits
from finback.server.protocols.openai.bodies import unsupported
from finback.server.protocols.translated import Chat, Json, Open, chat_params

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_HOSTED_ITEMS = ("web_search_call", "tool_search_call", "tool_search_output")


class Part(BaseModel):
    type: str
    text: str = ""


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


Parts = Annotated[list[Part], Field(default=[], fail_fast=True), BeforeValidator(_parts)]


class Item(BaseModel):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Parts
    summary: Parts
    output: Parts
    call_id: str | None = None
    namespace: str | None = None
    name: str = ""
    arguments: str | Json = ""
    input: str = ""

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role else "item_reference")


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Tool(Open):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[Tool]" = Field(default=[])


class TextFormat(Open):
    type: str


class Text(Open):
    format: TextFormat | None = None


class ResponsesBody(Open):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Is 221 prime?"}]})

    model: str | None = None
    input: Annotated[
        list[Item],
        Field(default=[], max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_items),
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    text: Text | None = None
    tools: list[Tool] | None = None
    tool_choice: str | Json | None = None


class Function(NamedTuple):
    """A tool as the model sees it, and as its calls are reported."""

    tool: Tool
    namespace: str | None

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.tool.name)

    def listed(self) -> Json:
        tool = self.tool
        if tool.type == "function":
            own = {
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": tool.strict,
            }
            return {"name": self.name} | {key: value for key, value in own.items() if value}
        grammar = (tool.format or {}).get("definition")
        described = {"description": f"Text in this grammar:\n{grammar}"} if grammar else {}
        parameters = {
            "type": "object",
            "properties": {"input": {"type": "string", **described}},
            "required": ["input"],
        }
        return {"name": self.name, "description": tool.description or "", "parameters": parameters}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def functions(tools: Sequence[Tool], namespace: str | None = None) -> Iterator[Function]:
    """Yields the callable tools. Agents also list tools that OpenAI hosts, which are left out."""
    for tool in tools:
        if tool.type == "namespace":
            yield from functions(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield Function(tool, namespace)


def as_chat(body: ResponsesBody, items: Sequence[Item]) -> Chat:
    extra = body.model_extra or {}
    for name in filter(extra.get, ("background", "conversation", "prompt", "top_logprobs")):
        raise unsupported(name)
    form, choice = body.text and body.text.format, body.tool_choice
    if isinstance(choice, dict):
        choice = {"name": flat_name(str(choice.get("namespace") or ""), str(choice.get("name")))}
    params = chat_params(
        extra,
        max_tokens=body.max_output_tokens,
        response_format=form and {"type": form.type, "json_schema": form.model_extra},
        tools=[function.listed() for function in functions(body.tools or ())] or None,
        tool_choice=choice,
    )
    system = [Message("system", body.instructions)] if body.instructions else []
    return Chat(body.model, system + _messages(items), params, extra.get("truncation") == "auto")


def _messages(items: Sequence[Item]) -> list[Message]:
    """Converts items to messages. A consecutive thought, answer and tool calls form one message."""
    messages: list[Message] = []
    for item in items:
        if item.kind in _HOSTED_ITEMS:
            continue
        new, last = _message(item), messages[-1] if messages else None
        opens_turn = item.kind == "reasoning" and last and (last.content or last.tool_calls)
        if opens_turn or not (last and last.role == new.role == "assistant"):
            messages.append(new)
        else:
            text, thought = last.content + new.content, last.reasoning + new.reasoning
            messages[-1] = Message("assistant", text, thought, last.tool_calls + new.tool_calls)
    return messages


def _message(item: Item) -> Message:
    if item.kind == "message":
        return Message(item.role or "", _text(item.content), attachments=_attachments(item.content))
    if item.kind == "reasoning":
        return Message("assistant", "", _text(item.content or item.summary))
    if item.kind in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.kind == "function_call" else {"input": item.input}
        call = ToolCall.of(item.call_id or "", flat_name(item.namespace, item.name), arguments)
        return Message("assistant", "", tool_calls=(call,))
    if item.kind in ("function_call_output", "custom_tool_call_output"):
        text, attachments = _text(item.output), _attachments(item.output)
        return Message("tool", text, tool_call_id=item.call_id or "", attachments=attachments)
    raise InputError(
        f"input holds an item of the type {item.kind!r:.60}, which is not supported.", "input"
    )


def _text(parts: Sequence[Part]) -> str:
    return "\n".join(part.text for part in parts if part.type in _TEXT_PARTS)


def _attachments(parts: Sequence[Part]) -> tuple[str, ...]:
    return tuple(part.type for part in parts if part.type not in _TEXT_PARTS)
