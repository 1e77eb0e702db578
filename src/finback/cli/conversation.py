"""The turns of a terminal chat, and the file that they are saved in."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from finback.chat.messages import Message, read_message
from finback.chat.truncation import without_turns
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
    dropped: int = 0  # the oldest turns, which no longer reach the model but are still saved
    # The contents of each file when this conversation last read or wrote it.
    files: dict[Path, list[dict[str, str]]] = field(default_factory=dict, compare=False)

    def messages(self) -> list[Message]:
        """Returns the messages that the model is given."""
        return without_turns(self._whole_chat(), self.dropped)

    def save(self, path: Path) -> None:
        """Saves the chat. A file is overwritten only if it holds an earlier state of this chat."""
        messages = self._as_saved()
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
        chat.files[path.resolve()] = chat._as_saved()
        return chat

    def _whole_chat(self) -> list[Message]:
        return [Message("system", self.system), *self.turns] if self.system else self.turns

    def _as_saved(self) -> list[dict[str, str]]:
        return [
            {key: text for key, text in asdict(message).items() if text or key == "content"}
            for message in self._whole_chat()
        ]
