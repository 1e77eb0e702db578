"""From a request for a response to the body of a chat completion."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from finback.errors import InputError
from finback.server import limits
from finback.server.protocols.openai.bodies import ChatBody, unsupported
from finback.server.protocols.translated import Json, Open, chat_body, only_text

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
    """Tools that OpenAI hosts are left out: agents list those whether or not a server has them."""
    for tool in tools:
        if tool.type == "namespace":
            yield from functions(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield Function(tool, namespace)


def as_chat(body: ResponsesBody, items: Sequence[Item]) -> ChatBody:
    extra = body.model_extra or {}
    for name in filter(extra.get, ("background", "conversation", "prompt", "top_logprobs")):
        raise unsupported(name)
    if extra.get("truncation") == "auto":
        raise unsupported("truncation")
    form, choice = body.text and body.text.format, body.tool_choice
    if isinstance(choice, dict):
        choice = {"name": flat_name(str(choice.get("namespace") or ""), str(choice.get("name")))}
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    return chat_body(
        body,
        model=body.model,
        messages=system + _messages(items),
        max_tokens=body.max_output_tokens,
        response_format=form and {"type": form.type, "json_schema": form.model_extra},
        tools=[function.listed() for function in functions(body.tools or ())] or None,
        tool_choice=choice,
    )


def _messages(items: Sequence[Item]) -> list[Json]:
    """A thought, an answer and calls that follow one another are one turn."""
    messages: list[Json] = []

    def turn(*, opens: bool = False) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (opens and (last["content"] or last["tool_calls"])):
            messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.kind == "message" and item.role == "assistant":
            turn()["content"] += _text(item.content)
        elif item.kind == "message":
            messages.append({"role": item.role, "content": _text(item.content)})
        elif item.kind == "reasoning":
            turn(opens=True)["reasoning"] += _text(item.content or item.summary)
        elif item.kind in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.kind == "function_call" else {"input": item.input}
            name = flat_name(item.namespace, item.name)
            turn()["tool_calls"].append({"id": item.call_id, "name": name, "arguments": arguments})
        elif item.kind in ("function_call_output", "custom_tool_call_output"):
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
            )
        elif item.kind not in _HOSTED_ITEMS:
            raise InputError(
                f"input holds an item of the type {item.kind!r:.60}, which is not supported.",
                "input",
            )
    return messages


def _text(parts: Sequence[Part]) -> str:
    for part in parts:
        if part.type not in _TEXT_PARTS:
            raise only_text(part.type, "input")
    return "\n".join(part.text for part in parts)
