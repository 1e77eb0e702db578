"""What a chat format is: how a family of models marks its thoughts, calls and results."""

import re
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple, Protocol

from finback.chat.formats.markup import CallMarkup as CallMarkup
from finback.chat.formats.markup import Literals
from finback.chat.messages import CallDelta, ToolCall, Turn
from finback.options.sampling import SamplingParams
from finback.tokenizer.tokenizer import Tokenizer


class Phase(IntEnum):
    """The stage that a reply has reached: before, in or after its thought."""

    START = auto()  # the model may open a thought, or answer straight away
    OPENED = auto()  # a thought is open, and has no text yet
    THOUGHT = auto()
    CLOSED = auto()  # the thought is over, and the answer has no text yet
    ANSWER = auto()


class Parts(NamedTuple):
    """What a piece of a reply has made certain."""

    reasoning: str
    answer: str
    calls: list[CallDelta]


class Reader(Protocol):
    """Takes a reply apart as it arrives."""

    @property
    def phase(self) -> Phase: ...

    @property
    def calling(self) -> bool: ...

    def feed(self, text: str, marker: str = "") -> Parts:
        """`marker` is the end of the text, if that was a marker's own token."""

    def flush(self) -> Parts: ...


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """formats/registry.py lists them. The parser, the grammar of a call and the limits on thinking
    all go by these fields. A format that needs more overrides methods."""

    marker: str | None  # a token that only its models have
    template: str = ""  # a pattern in their templates, if others have that token too
    think: str = "<think>"
    end_think: str = "</think>"
    padding: str = "\n"  # inside each of those tags, and twice after the thought
    answer: str = ""  # what begins an answer, if anything does
    turn_end: str | None = None  # unless it is the marker after an answer in the template
    ends_thought: tuple[str, ...] = ()  # markers in whose place an open thought is closed
    ends_answer: tuple[str, ...] = ()  # markers in whose place the turn is ended
    calls: CallMarkup
    thinks: bool = False  # even if neither its tokens nor its template show the tags
    always_thinks: bool = False  # Finback then opens a thought that the model might skip
    lists_tools: bool = False  # its models know the markup, so a template need only list tools
    takes_repeats: bool = True  # whether two turns of one speaker in a row stay apart
    template_continues: bool = True  # whether a template may write an answer that is to go on
    sampling: SamplingParams = field(default_factory=SamplingParams)  # unless the files have any

    def variables(self, params: SamplingParams) -> dict[str, Any]:
        """What its templates call a request's options."""
        return {}

    def budget(self, params: SamplingParams) -> int | None:
        return params.budget

    def template_turns(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        """A chat as its templates need it."""
        return turns

    def template_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return tools

    def reader(self, phase: Phase, *, has_tools: bool) -> Reader | None:
        """None if tags and the markup of calls say all."""
        return None

    def reply_rule(self, phase: Phase, literals: Literals, answer: str | None) -> str | None:
        """A grammar for all that follows the thought, if tools call for one: the rule `calls`, or
        else the rule `answer`, which is empty for any text and None if a call must be made."""
        return None

    def hidden(self, tokenizer: Tokenizer) -> set[int]:
        """The special tokens that a reply's text leaves out: all that it is not parsed by."""
        read = re.compile(f"(?i){re.escape(self.think)}|{re.escape(self.end_think)}|tool")
        markup = self.calls.write_calls([ToolCall("", "", '{"": ""}')] * 2)
        special = tokenizer.special.items()
        return {token for token, text in special if not (read.search(text) or text in markup)}

    def open_thought(self, thought: str = "") -> str:
        return self.think + self.padding + thought

    def after_thought(self, *, has_tools: bool = False) -> str:
        """Returns the text that follows a thought's closing tag. With tools it does not open the
        answer, since the model may call one instead."""
        return 2 * self.padding + ("" if has_tools else self.answer)

    def closed_thought(self, thought: str, *, has_tools: bool = False) -> str:
        closing = self.padding + self.end_think + self.after_thought(has_tools=has_tools)
        return self.open_thought(thought) + closing

    def split_thought(self, content: str) -> tuple[str | None, str | None]:
        """An assistant's thought, if its content has one, and its answer, if the thought ended.

        The opening tag is missing where the prompt wrote it. Tags further in are only quoted, and
        so is one in the middle of a sentence.
        """
        opens = content.lstrip().startswith(self.think)
        text, tag = content.lstrip().removeprefix(self.think), re.escape(self.end_think)
        closed = re.search(rf"(?<![ `'\"(]){tag}|{tag}(?=\n\n)", text)
        closed = closed or (re.search(tag, text) if opens else None)
        thought, answer = (text[: closed.start()], text[closed.end() :]) if closed else (text, "")
        if opens:
            return thought, answer if closed else None
        if closed and self.think not in thought:
            return self.padding + thought, answer
        return None, content

    def ends_closed(self, prompt: str) -> bool:
        """No regex: its search of a long prompt would hold the GIL, and so stall every reply."""
        return prompt.rstrip().endswith(self.end_think)

    def without_last_tags(self, prompt: str) -> str:
        """Returns the prompt without the open or empty thought that it may end with."""
        if self.ends_closed(prompt):
            prompt = prompt.rstrip().removesuffix(self.end_think)
        bare = prompt.rstrip()
        return bare.removesuffix(self.think) if bare.endswith(self.think) else prompt
