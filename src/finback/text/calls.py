"""Finding tool calls in an answer that arrives in arbitrary pieces."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from finback.text.markup import Markup
from finback.text.messages import ToolCall
from finback.text.split import overhang


@dataclass(frozen=True)
class CallDelta:
    """A call's first piece has its id and name, and the others go on with its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class CallParser:
    """A grammar sees to it that what follows the trigger is well formed."""

    def __init__(self, markup: Markup, *, leading: bool = False) -> None:
        """With `leading`, calls are the whole answer or none of it: JSON may quote the trigger."""
        self.calling = False
        self._markup, self._leading, self._listening = markup, leading, True
        self._held, self._count = "", 0
        self._arguments: _JsonEnd | None = None

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        """What is now certain to be plain answer, and the pieces of calls."""
        text, self._held = self._held + text, ""
        plain, trigger = "", self._markup.trigger
        if not self.calling:
            if self._leading and not trigger.startswith(text[: len(trigger)]):
                self._listening = False
            if not self._listening:
                return text, []
            plain, found, _ = text.partition(trigger)
            plain = plain[: len(plain) - (0 if found else overhang(plain, [trigger]))].rstrip()
            text, self.calling = text[len(plain) :], bool(found)
        deltas = []
        while self.calling and text:
            if self._arguments:
                piece = text[: self._arguments.feed(text)]
                deltas.append(CallDelta(self._count - 1, arguments=piece))
                text = text[len(piece) :]
                if not self._arguments.depth:
                    self._arguments = None
                continue
            name, found, rest = text.partition(self._markup.head)[2].partition(self._markup.middle)
            if not found:
                break
            deltas.append(CallDelta(self._count, f"call_{secrets.token_hex(12)}", name))
            text, self._arguments, self._count = rest, _JsonEnd(), self._count + 1
        self._held = text
        return plain, deltas

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self.calling else held


class _JsonEnd:
    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def feed(self, text: str) -> int:
        """How much of the text is still the object's."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character in '"\\':
                self._quoted ^= character == '"'
                self._escaped = character == "\\"
            elif not self._quoted and character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return index + 1
        return len(text)


def joined(deltas: Iterable[CallDelta]) -> list[ToolCall]:
    pieces: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.index, []).append(delta)
    return [
        ToolCall(own[0].id, own[0].name, "".join(delta.arguments for delta in own))
        for own in pieces.values()
    ]
