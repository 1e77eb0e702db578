"""A chat's turns: which of them fit the context, and their file."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from finback.chat.messages import Message, read_message
from finback.errors import InputError
from finback.files.documents import Document, read_object
from finback.files.storage import json_line, write_whole

FORMAT, VERSION = "finback-chat", 1


class _Saved(Document):
    version: int
    messages: list[Any]


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Message] = field(default_factory=list)
    first: int = 0  # turns before this no longer reach the model, but are still saved
    # What each file held when this conversation last read or wrote it.
    files: dict[Path, list[dict[str, str]]] = field(default_factory=dict, compare=False)

    def messages(self) -> list[dict[str, str]]:
        """What the model is given."""
        return self._with_system(self.turns[self.first :])

    def fit(self, length: Callable[[list[dict[str, str]]], int], limit: int) -> int:
        """Leaves out the oldest turns until the prompt is within the limit. Returns how many."""
        if length(self.messages()) <= limit:
            return 0
        later = [i for i, turn in enumerate(self.turns) if turn.role == "user" and i > self.first]
        if not later:
            return 0

        def fits(first: int) -> bool:
            return length(self._with_system(self.turns[first:])) <= limit

        # The last question stays, whether it fits or not.
        index = bisect_left(later, True, hi=len(later) - 1, key=fits)
        self.first = later[index]
        return index + 1

    def save(self, path: Path) -> None:
        """Replaces only an earlier state of this conversation."""
        messages = self._with_system(self.turns)
        if path.exists():
            try:
                stored = Conversation.load(path).files[path.resolve()]
            except (InputError, OSError):
                raise InputError(
                    f"{path} exists and is not a saved chat. Choose another name."
                ) from None
            if stored not in (messages[: len(stored)], self.files.get(path.resolve())):
                raise InputError(f"{path} holds another chat. Choose another name, or delete it.")
        with write_whole(path) as file:
            file.write(json_line({"format": FORMAT, "version": VERSION, "messages": messages}, 2))
        self.files[path.resolve()] = messages

    @classmethod
    def load(cls, path: Path) -> Self:
        if (data := read_object(path)).get("format") != FORMAT:
            raise InputError(f"{path} is not a chat that Finback saved.")
        if (document := _Saved.parse(data, path)).version > VERSION:
            raise InputError(f"{path} was saved by a newer Finback. Upgrade to open it.")
        entries = enumerate(document.messages)
        messages = [read_message(entry, f"{path}: messages[{i}]") for i, entry in entries]
        system = "\n\n".join(m.content for m in messages if m.role == "system")
        chat = cls(system or None, [m for m in messages if m.role != "system"])
        chat.files[path.resolve()] = chat._with_system(chat.turns)
        return chat

    def _with_system(self, turns: list[Message]) -> list[dict[str, str]]:
        opening = [Message("system", self.system)] if self.system else []
        return [
            {key: text for key, text in asdict(message).items() if text or key == "content"}
            for message in opening + turns
        ]
