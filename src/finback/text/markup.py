"""How tool calls and their results are written."""

from collections.abc import Iterable
from dataclasses import dataclass

from finback.text.messages import ToolCall
from finback.text.tokenizer import Tokenizer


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

    @property
    def trigger(self) -> str:
        """Once this is said, a call has begun."""
        return self.opening or self.head.partition("\n")[0]

    def write_calls(self, calls: Iterable[ToolCall]) -> str:
        each = (self.head + call.name + self.middle + call.arguments + self.tail for call in calls)
        return self.opening + "\n".join(each) + self.closing

    def write_results(self, results: Iterable[str]) -> str:
        return "\n".join(text.join(self.result) for text in results).join(self.results)


R1 = Markup(
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
    results=("<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"),
    result=("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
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
)


def markup_of(tokenizer: Tokenizer) -> Markup:
    return R1 if R1.opening in tokenizer.markers else PLAIN
