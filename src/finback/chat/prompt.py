"""From messages to the tokens of a prompt."""

import os
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import partial

from finback.chat.escaping import Escaper
from finback.chat.formats.base import ChatFormat
from finback.chat.formats.registry import chat_format_of
from finback.chat.history import ChatWriter
from finback.chat.messages import Message, Messages, read_messages
from finback.chat.template import (
    JinjaTemplate,
    Template,
    load_template,
)
from finback.chat.tools import Tools
from finback.errors import InputError
from finback.options import SamplingParams
from finback.tokenizer.tokenizer import TYPED, Tokenizer

_CONTINUE_HERE = f"{TYPED}here{TYPED}"  # where a message that is to be continued ends


class Phase(IntEnum):
    """Where a reply stands."""

    START = auto()  # the model may open a thought, or answer straight away
    OPENED = auto()  # a thought is open, and has no text yet
    THOUGHT = auto()
    CLOSED = auto()  # the thought is over, and the answer has no text yet
    ANSWER = auto()


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    phase: Phase = Phase.ANSWER  # in which the reply begins
    may_think: bool = False  # the template leaves it to the model to open a thought
    must_think: bool = False  # Finback opens it, since the model may skip it
    tools: Tools | None = None  # those that it offers


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        own: str | None,
        given: str | os.PathLike[str] | None = None,
        most: int | None = None,
        system: str | None = None,
    ) -> None:
        """A prompt of more than `most` tokens may lack its beginning, as in `Tokenizer.encode`.
        `system` is for a chat that has no system message."""
        self._system = system
        self.tokenizer, self.most, self.format = tokenizer, most, chat_format_of(tokenizer)
        self.hidden = self.format.hidden(tokenizer)
        self._encode = partial(tokenizer.encode, most=most)
        template: Template | None = None
        if given is not None:
            template = load_template(given, tokenizer, self.format)
        elif own is not None:
            template = JinjaTemplate(own, tokenizer)
        self.source = template.source if template else None
        self.is_jinja = isinstance(template, JinjaTemplate)
        sources = (own or "") + (self.source or "")
        uses_tags = self.format.think in sources or self.format.end_think in sources
        self.thinks = self.format.think in tokenizer.markers or uses_tags
        self._always_thinks = self.thinks and self.format.always_thinks
        self._expects_thought = self._always_thinks or uses_tags
        self._has_switch = "enable_thinking" in (self.source or "")
        self._writer = (
            ChatWriter(template, tokenizer, self.format, thinks=self.thinks) if template else None
        )

    @property
    def turn_end(self) -> int | None:
        """The token with which the template ends an assistant's turn."""
        marker = self._writer and self._writer.conventions.turn_end
        return self.tokenizer.marker_ids[marker] if marker else None

    def prompt(self, messages: Messages, params: SamplingParams | None = None) -> Prompt:
        """By default a last message from the assistant is continued, and else a new one begins."""
        if (writer := self._writer) is None:
            raise InputError("The model has no chat template. Give one with --chat-template.")
        params, chat = params or SamplingParams(), read_messages(messages)
        if self._system and chat[0].role != "system":
            chat.insert(0, Message("system", self._system))
        tools = Tools.of(params, writer.conventions)
        if params.votes > 1 and not (params.formats or tools):
            chat[-1] = _asking_for_a_box(chat[-1])
        continues = params.continue_final_message
        if continues is None:
            continues = chat[-1].role == "assistant" and params.add_generation_prompt is None
        if not continues and params.add_generation_prompt is False:
            text = writer.chat(chat, params, tools, add_generation_prompt=False)
            return Prompt(self._encode(text), Phase.START, tools=tools)
        if chat[-1].tool_calls:
            raise InputError(
                "messages end with tool calls. Add their results, with the role tool.", "messages"
            )
        if continues and (so_far := self._continued(writer, chat, params, tools)):
            return Prompt(self._encode(so_far), tools=tools)
        begun = chat.pop() if continues else Message("assistant", "")
        prompt = self._new_turn(writer, writer.chat(chat, params, tools), begun, params, tools)
        # An R1 distill sometimes skips its thought. A model that can do without one copies its
        # earlier turns, whose thoughts have been left out.
        may_skip = self._always_thinks or (
            self._has_switch and any(m.role == "assistant" for m in chat)
        )
        return replace(prompt, must_think=prompt.may_think and may_skip)

    def _continued(
        self, writer: ChatWriter, chat: list[Message], params: SamplingParams, tools: Tools | None
    ) -> str | None:
        """As the template writes the last message. None if that would lose its thought."""
        last = chat[-1]
        if last.role == "assistant":
            has_thought = last.reasoning or self.format.split_thought(last.content)[0] is not None
            if has_thought or not last.content or self._always_thinks or not self.is_jinja:
                return None
        chat = [*chat[:-1], replace(last, content=f"{last.content}{_CONTINUE_HERE} ")]
        whole = writer.chat(chat, params, tools, add_generation_prompt=False)
        text, found, rest = whole.partition(_CONTINUE_HERE)
        if not found:
            raise InputError("The chat template drops the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims

    def _new_turn(
        self,
        writer: ChatWriter,
        text: str,
        begun: Message,
        params: SamplingParams,
        tools: Tools | None,
    ) -> Prompt:
        """Templates open the thought, close it or do neither, so that is taken off and decided."""
        closed, before = self.format.ends_closed(text), self.format.without_last_tags(text)
        text, start = before, text[len(before) :]
        if begun.content or begun.reasoning:
            start = _continuation(begun, self.format, writer.escaper, thinks=bool(start))
        think, phase = params.think != "off" and not closed, _phase_after(start, self.format)
        if not think and self.thinks and phase < Phase.CLOSED:
            thought = start.removeprefix(self.format.think).strip()
            start, phase = self.format.closed_thought(thought), Phase.CLOSED
        may_think = think and self._expects_thought and phase is Phase.START
        may_think = may_think and not writer.conventions.markup.continues_turn(text)
        tokens = self._encode(text + start)
        return Prompt(tokens, phase, may_think, tools=tools)


def _asking_for_a_box(question: Message) -> Message:
    """Votes can be counted only if each states its answer in one form."""
    if question.role != "user" or "\\boxed" in question.content:
        return question
    request = "End with your final answer, as short as it can be, in \\boxed{}."
    return replace(question, content=f"{question.content}\n\n{request}")


def _continuation(message: Message, format: ChatFormat, escaper: Escaper, *, thinks: bool) -> str:
    escape = escaper.text
    thought, answer = format.split_thought(message.content)
    if thought is not None and not message.reasoning:
        return (
            format.think
            + escape(thought)
            + ("" if answer is None else format.end_think + escape(answer))
        )
    reasoning, content = escape(message.reasoning), escape(message.content)
    if not content:
        return f"{format.think}\n{reasoning}"
    return (format.closed_thought(reasoning) if thinks or reasoning else "") + content


def _phase_after(start: str, format: ChatFormat) -> Phase:
    """Where a reply stands once it has said `start`."""
    thought, closed, answer = start.partition(format.end_think)
    if closed:
        return Phase.ANSWER if answer.strip() else Phase.CLOSED
    if thought.startswith(format.think):
        return Phase.THOUGHT if thought.removeprefix(format.think).strip() else Phase.OPENED
    return Phase.ANSWER if start else Phase.START
