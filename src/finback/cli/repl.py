"""The loop behind `finback chat`: reading turns, and the commands that begin with a slash."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from finback.api import LLM
from finback.chat.messages import Message
from finback.cli.conversation import Conversation
from finback.cli.display import closing_line, note, show_reply
from finback.errors import InputError
from finback.files import storage
from finback.files.text import decode_lines
from finback.options import SamplingParams

HELP = '''\
/clear       start again
/retry       answer the last question anew
/save FILE   save the conversation
/load FILE   go on with a saved one
/exit        leave; so does Ctrl-D
Alt-Enter starts a new line, and """ opens and closes a block of lines.
Tab has a thinking model answer now, and Ctrl-C stops a reply.'''

_FENCE = '"""'


class Repl:
    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self.conversation = Conversation(system)
        self._llm, self._params = llm, params
        self._commands: dict[str, Callable[[str], None]] = {
            "clear": self._clear,
            "retry": self._retry,
            "save": self._save,
            "load": self._load,
            "help": lambda _: note(HELP),
        }

    def run(self, lines: Iterable[str]) -> None:
        for text in _turns(iter(lines)):
            command = re.fullmatch(r"/(\w+)(?: +(.*))?", text.strip())
            try:
                if not command:
                    self._answer([*self.conversation.turns, Message("user", _unfenced(text))])
                elif command[1] in ("exit", "quit"):
                    return
                elif command[1] in self._commands:
                    self._commands[command[1]](command[2] or "")
                else:
                    raise InputError(f"There is no command /{command[1]}. /help lists them.")
            except BrokenPipeError:
                raise
            except (InputError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)

    def _answer(self, turns: list[Message]) -> None:
        """The conversation changes only once there is a reply."""
        llm, params = self._llm, self._params
        asked = replace(self.conversation, turns=turns)
        room = min(params.max_tokens or llm.context, llm.context // 4)
        dropped = asked.fit(
            lambda m: len(llm.prompter.prompt(m, params).tokens), llm.context - room
        )
        reply = show_reply(llm, asked.messages(), params, keys=True)
        if dropped:
            oldest = "turn was" if dropped == 1 else f"{dropped} turns were"
            note(f"The context is full, so the oldest {oldest} left out.")
        closing_line(llm, reply, params)
        asked.turns.append(Message("assistant", reply.text, reply.reasoning))
        self.conversation = asked

    def _clear(self, _: str) -> None:
        self.conversation = Conversation(self.conversation.system)
        note("The conversation is cleared.")

    def _retry(self, _: str) -> None:
        turns = self.conversation.turns
        questions = [i for i, turn in enumerate(turns) if turn.role == "user"]
        if not questions:
            raise InputError("There is nothing to retry yet. Ask a question first.")
        if self._params.seed is not None:  # the same seed would give the same reply
            self._params = replace(self._params, seed=self._params.seed + 1)
        if self._llm.requests.sampling(self._params).temperature == 0:
            note("At temperature 0 the answer stays the same; --temperature makes it vary.")
        self._answer(turns[: questions[-1] + 1])

    def _save(self, name: str) -> None:
        self.conversation.save(path := _path(name, "/save"))
        note(f"Saved to {path}.")

    def _load(self, name: str) -> None:
        self.conversation = Conversation.load(path := _path(name, "/load"))
        note(f"Loaded {len(self.conversation.turns)} messages from {path}.")


def typed_lines(model: str) -> Iterator[str]:
    """From a terminal, with editing and history; or else from a pipe."""
    if not sys.stdin.isatty():
        lines = decode_lines(
            cast(io.BufferedReader, sys.stdin.buffer), "Standard input", lenient=True
        )
        yield from (line.removesuffix("\n") for line in lines)
        return

    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history: History = InMemoryHistory()
    with suppress(OSError):
        storage.home().mkdir(parents=True, exist_ok=True)
        (file := storage.home() / "history").touch(mode=0o600)
        history = FileHistory(file)
    session: PromptSession[str] = PromptSession(
        ">>> ", history=history, key_bindings=keys, output=create_output(sys.stderr)
    )
    note(f"Chatting with {model}. Tab cuts a thought short; /help lists the commands.")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            note("Ctrl-D or /exit leaves.")
        except EOFError:
            return


def _turns(lines: Iterator[str]) -> Iterator[str]:
    for text in lines:
        while text.startswith(_FENCE) and not text[len(_FENCE) :].rstrip().endswith(_FENCE):
            text += "\n" + next(lines, _FENCE)
        if _unfenced(text).strip():
            yield text


def _unfenced(text: str) -> str:
    fenced = text.startswith(_FENCE)
    return text.rstrip()[len(_FENCE) : -len(_FENCE)].strip("\n") if fenced else text


def _path(name: str, command: str) -> Path:
    if not (name := name.strip().strip("'\"")):
        raise InputError(f"{command} needs a file's name, such as chat.json.")
    return Path(name).expanduser()
