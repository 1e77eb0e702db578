"""Chat messages, from the forms that clients send to one form."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from finback.errors import InputError
from finback.tokenizer.tokenizer import valid_text

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
Turn: TypeAlias = dict[str, Any]  # a message, as templates read it

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_REASONING = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallDelta:
    """A call's first piece has its id and name, and the others go on with its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    @classmethod
    def opening(cls, index: int, name: str) -> Self:
        return cls(index, f"call_{secrets.token_hex(12)}", name)


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of a tool's result
    name: str = ""  # of the speaker, or of the function that gave a result


def read_message(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(
            f"{where} must have a role and content, but is {message!r:.60}.", "messages"
        )
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(
            f"{where} has the role {role!r}. Use one of {', '.join(_ROLES)}.", "messages"
        )
    if message.get("content") is None and role != "assistant":
        raise InputError(f"{where} has no content.", "messages")
    reasoning = next(filter(None, map(message.get, _REASONING)), None)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise InputError(
            f"{where} has tool_calls, which must be a list in an assistant's message.", "messages"
        )
    return Message(
        _ROLES[role],
        _text(message.get("content"), where),
        _text(reasoning, where),
        tuple(_call(call, where) for call in calls),
        valid_text(str(message.get("tool_call_id") or ""), where),
        valid_text(str(message.get("name") or ""), where),
    )


def read_messages(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(
            "A chat needs text, or a list of messages with a role and content each.", "messages"
        )
    return [read_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def with_results(
    turns: Sequence[Turn],
) -> Iterator[tuple[Turn, list[tuple[dict[str, Any], list[Turn]]]]]:
    """Each turn, and each of its calls with the results that answer it: by id, or else in order.
    A result that follows no call stays a turn of its own."""
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        calls: list[tuple[dict[str, Any], list[Turn]]]
        calls = [(call, []) for call in turn.get("tool_calls", ())]
        while calls and index < len(turns) and turns[index]["role"] == "tool":
            result, index = turns[index], index + 1
            named = [each for each in calls if each[0]["id"] == result.get("tool_call_id")] or calls
            next((each for each in named if not each[1]), named[-1])[1].append(result)
        yield turn, calls


def _call(call: Any, where: str) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"{where} has a tool call with no function's name.", "messages")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    parts = (str(call.get("id") or ""), function["name"], text)
    return ToolCall(*(valid_text(part, where) for part in parts))


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return valid_text(content or "", where)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return valid_text("\n".join(part["text"] for part in content), where)
    raise InputError(
        f"{where} must hold text or a list of text parts; the model reads no other.", "messages"
    )


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)
