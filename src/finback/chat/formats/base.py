"""What a chat format is: how a family of models marks its thoughts, calls and results."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from finback.chat.messages import ToolCall
from finback.options.sampling import SamplingParams
from finback.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class CallMarkup:
    """Calls are `first` NAME `middle` ARGUMENTS, then `between` and the same for each further
    call, and then `last`."""

    first: str
    middle: str
    between: str | None  # None if a reply holds one call at most
    last: str
    gap: str = "\n"  # between an answer and its calls
    # For a template that has no place for results: around each of them, and around all.
    result: tuple[str, str] = ("<tool_response>\n", "\n</tool_response>")
    results: tuple[str, str] = ("", "")
    # For results that are no one's turn, the markers that a template would put around them.
    turn_markers: tuple[str, str] | None = None
    # Whether templates that use it can be trusted with the calls of earlier turns.
    template_writes_calls: bool = True

    @property
    def trigger(self) -> str:
        """Once this is said, a call has begun. It is empty where a call is bare JSON."""
        return re.split(r"(?<=>)|[{\n]", self.first, maxsplit=1)[0].rstrip()

    def write_calls(self, calls: Iterable[ToolCall]) -> str:
        each = (call.name + self.middle + call.arguments for call in calls)
        return self.first + (self.between or f"{self.last}\n{self.first}").join(each) + self.last

    def write_answer(self, text: str, calls: Iterable[ToolCall]) -> str:
        return (text and text + self.gap) + self.write_calls(calls)

    def write_results(self, results: Iterable[str]) -> str:
        return "\n".join(text.join(self.result) for text in results).join(self.results)

    def without_turns(self, prompt: str) -> str:
        """A prompt whose results were rendered as the user's turns, as the model expects it."""
        if self.turn_markers is None:
            return prompt
        (opening, closing), (before, after) = self.results, self.turn_markers
        return prompt.replace(before + opening, opening).replace(closing + after, closing)

    def continues_turn(self, prompt: str) -> bool:
        """Whether it ends in results within the model's turn, which has had its thought."""
        return self.turn_markers is not None and prompt.endswith(self.results[1])


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """formats/registry.py lists them. The parser, the grammar of a call and the limits on thinking
    all go by these fields."""

    marker: str | None  # a token that only its models have
    think: str = "<think>"
    end_think: str = "</think>"
    calls: CallMarkup
    always_thinks: bool = False  # Finback then opens a thought that the model might skip
    takes_repeats: bool = True  # whether two turns of one speaker in a row stay apart
    sampling: SamplingParams = field(default_factory=SamplingParams)  # unless the files have any

    def hidden(self, tokenizer: Tokenizer) -> set[int]:
        """The special tokens that a reply's text leaves out: all that it is not parsed by."""
        read = re.compile(f"(?i){re.escape(self.think)}|{re.escape(self.end_think)}|tool")
        markup = self.calls.first + self.calls.middle + (self.calls.between or "") + self.calls.last
        special = tokenizer.special.items()
        return {token for token, text in special if not (read.search(text) or text in markup)}

    def closed_thought(self, thought: str) -> str:
        return f"{self.think}\n{thought}\n{self.end_think}\n\n"

    def split_thought(self, content: str) -> tuple[str | None, str | None]:
        """An assistant's thought, if its content has one, and its answer, if the thought ended.

        The opening tag is missing where the prompt wrote it. Tags further in are only quoted.
        """
        opens = content.lstrip().startswith(self.think)
        thought, closed, answer = (
            content.lstrip().removeprefix(self.think).partition(self.end_think)
        )
        if opens:
            return thought, answer if closed else None
        return (f"\n{thought}", answer) if closed and self.think not in thought else (None, content)

    def ends_closed(self, prompt: str) -> bool:
        """No regex: its search of a long prompt would hold the GIL, and so stall every reply."""
        return prompt.rstrip().endswith(self.end_think)

    def without_last_tags(self, prompt: str) -> str:
        """Without the open thought, or the empty one, that it may end with."""
        if self.ends_closed(prompt):
            prompt = prompt.rstrip().removesuffix(self.end_think)
        bare = prompt.rstrip()
        return bare.removesuffix(self.think) if bare.endswith(self.think) else prompt
