"""How tool calls and their results are written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from finback.text.messages import ToolCall

USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # R1's, and those of its distills


@dataclass(frozen=True)
class Markup:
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
    unwanted: tuple[str, str] | None = None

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
        if self.unwanted is None:
            return prompt
        (opening, closing), (before, after) = self.results, self.unwanted
        return prompt.replace(before + opening, opening).replace(closing + after, closing)

    def goes_on(self, prompt: str) -> bool:
        """Whether it ends in results within the model's turn, which has had its thought."""
        return self.unwanted is not None and prompt.endswith(self.results[1])


R1 = Markup(
    first="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    between="\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    last="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    gap="",
    result=("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    results=("<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"),
    unwanted=(USER, ASSISTANT),
)
# Qwen's and SmolLM3's. Most of the distills come from Qwen models.
HERMES = Markup(
    first='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    last="}\n</tool_call>",
)
