"""How tool calls and their results are written."""

from collections.abc import Iterable
from dataclasses import dataclass

from finback.text.messages import ToolCall
from finback.text.tokenizer import Tokenizer

USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # R1's, and those of its distills


@dataclass(frozen=True)
class Markup:
    """Calls are `opening`, then for each `head` NAME `middle` ARGUMENTS `tail` with a newline
    between two, and then `closing`. Results are wrapped alike."""

    opening: str
    head: str
    middle: str
    tail: str
    closing: str
    results: tuple[str, str]
    result: tuple[str, str]
    gap: str = ""  # between an answer and its calls
    # For results that are no one's turn, the markers that a template would put around them.
    unwanted: tuple[str, str] | None = None

    @property
    def trigger(self) -> str:
        """Once this is said, a call has begun."""
        return self.opening or self.head.partition("\n")[0]

    def write_calls(self, calls: Iterable[ToolCall]) -> str:
        each = (self.head + call.name + self.middle + call.arguments + self.tail for call in calls)
        return self.opening + "\n".join(each) + self.closing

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
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
    results=("<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"),
    result=("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    unwanted=(USER, ASSISTANT),
)
# For the distills: what the Qwen models that most of them come from were taught.
PLAIN = Markup(
    opening="",
    head='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    closing="",
    results=("", ""),
    result=("<tool_response>\n", "\n</tool_response>"),
    gap="\n",
)


def markup_of(tokenizer: Tokenizer) -> Markup:
    return R1 if R1.opening in tokenizer.markers else PLAIN
