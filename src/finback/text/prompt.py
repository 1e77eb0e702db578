"""From messages to the tokens of a prompt."""

import os
import re
from dataclasses import dataclass, replace

from finback.errors import InputError
from finback.text.messages import Message, Messages, normalize
from finback.text.split import Phase
from finback.text.template import JinjaTemplate, Template, load_template
from finback.text.tokenizer import END_THINK, THINK, TYPED, Tokenizer, any_of


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    phase: Phase = Phase.ANSWER  # in which the reply begins


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, own: str | None, given: str | os.PathLike[str] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._template: Template | None = None
        if given is not None:
            self._template = load_template(given, tokenizer)
        elif own is not None:
            self._template = JinjaTemplate(own, tokenizer)
        self.source = self._template.source if self._template else None
        self.is_jinja = isinstance(self._template, JinjaTemplate)
        sources = (own or "") + (self.source or "")
        self.thinks = THINK in tokenizer.markers or THINK in sources or END_THINK in sources
        self._markers = any_of(tokenizer.markers | {THINK, END_THINK})
        self._all_but_tags = any_of(tokenizer.markers - {THINK, END_THINK})

    def prompt(self, messages: Messages, *, think: bool = True) -> Prompt:
        """A last message from the assistant is continued; otherwise a new one begins."""
        if self._template is None:
            raise InputError("The model has no chat template. Give one with --chat-template.")
        turns = [self._as_typed(message) for message in normalize(messages)]
        begun = turns.pop() if turns[-1].role == "assistant" else Message("assistant", "")
        text = self._template.render(turns, think=think)

        # Templates differ in whether they open the thought, so take that off and decide here.
        opened = re.search(rf"{THINK}\s*\Z", text)
        if begun.content or begun.reasoning:
            start = self._continuation(begun, thinks=bool(opened))
        else:
            start = opened[0] if opened else ""
        text = text[: opened.start()] if opened else text

        phase = _phase_after(start)
        skipped = text.rstrip().endswith(END_THINK)  # by a template that reads enable_thinking
        if not think and self.thinks and phase < Phase.CLOSED and not skipped:
            start = _closed(start.removeprefix(THINK).strip())
            phase = Phase.CLOSED
        return Prompt(self._tokenizer.encode(text + start), phase)

    def _as_typed(self, message: Message) -> Message:
        """Markers inside a message are only text; but templates must see an assistant's tags."""
        markers = self._all_but_tags if message.role == "assistant" else self._markers
        content, reasoning = (
            markers.sub(lambda match: match[0][0] + TYPED + match[0][1:], text)
            for text in (message.content, message.reasoning)
        )
        return replace(message, content=content, reasoning=reasoning)

    def _continuation(self, message: Message, *, thinks: bool) -> str:
        if message.content.lstrip().startswith(THINK):
            return message.content.lstrip()
        if END_THINK in message.content:
            return f"{THINK}\n{message.content}"
        if not message.content:
            return f"{THINK}\n{message.reasoning}"
        return (_closed(message.reasoning) if thinks or message.reasoning else "") + message.content


def _closed(thought: str) -> str:
    return f"{THINK}\n{thought}\n{END_THINK}\n\n"


def _phase_after(start: str) -> Phase:
    """Where a reply stands once it has said `start`."""
    thought, closed, answer = start.partition(END_THINK)
    if closed:
        return Phase.ANSWER if answer.strip() else Phase.CLOSED
    if thought.startswith(THINK):
        return Phase.THOUGHT if thought.removeprefix(THINK).strip() else Phase.OPENED
    return Phase.ANSWER if start else Phase.START
