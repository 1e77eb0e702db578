"""From messages to the tokens of a prompt."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from finback.errors import InputError
from finback.params import SamplingParams
from finback.text.markup import ASSISTANT, markup_of
from finback.text.messages import Message, Messages, ToolCall, alternating, read_messages
from finback.text.split import Phase
from finback.text.template import OPEN_THOUGHT, JinjaTemplate, Template, load_template
from finback.text.tokenizer import END_THINK, THINK, TYPED, Tokenizer, any_of
from finback.text.tools import Toolbox

R1_MARKER = ASSISTANT  # a model that has it is R1 or a distill


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    phase: Phase = Phase.ANSWER  # in which the reply begins
    may_think: bool = False  # the template leaves it to the model to open a thought
    must_think: bool = False  # as DeepSeek advises, since a distill sometimes skips it
    tools: Toolbox | None = None  # those that it describes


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
        self._uses_tags = THINK in sources or END_THINK in sources
        self.thinks = THINK in tokenizer.markers or self._uses_tags
        self._is_r1 = self.thinks and R1_MARKER in tokenizer.markers
        self._markup = markup_of(tokenizer)
        self._markers = any_of(tokenizer.markers | {THINK, END_THINK})
        self._all_but_tags = any_of(tokenizer.markers - {THINK, END_THINK})

    def for_request(self, messages: Messages, params: SamplingParams) -> Prompt:
        return self.prompt(messages, think=params.think != "off", tools=Toolbox.of(params))

    def prompt(
        self, messages: Messages, *, think: bool = True, tools: Toolbox | None = None
    ) -> Prompt:
        """A last message from the assistant is continued; otherwise a new one begins."""
        if self._template is None:
            raise InputError("The model has no chat template. Give one with --chat-template.")
        turns = self._turns(read_messages(messages), tools)
        begun = turns.pop() if turns[-1].role == "assistant" else Message("assistant", "")
        text = self._markup.without_turns(self._template.render(turns, think=think))

        # Templates differ in whether they open the thought, so take that off and decide here.
        opened = OPEN_THOUGHT.search(text)
        if begun.content or begun.reasoning:
            start = _continuation(begun, thinks=bool(opened))
        else:
            start = opened[0] if opened else ""
        text = text[: opened.start()] if opened else text

        phase = _phase_after(start)
        skipped = text.rstrip().endswith(END_THINK)  # by a template that reads enable_thinking
        if not think and self.thinks and phase < Phase.CLOSED and not skipped:
            start = _closed(start.removeprefix(THINK).strip())
            phase = Phase.CLOSED
        expected = (self._is_r1 or self._uses_tags) and not self._markup.goes_on(text)
        may_think = think and expected and phase is Phase.START
        tokens = self._tokenizer.encode(text + start)
        return Prompt(tokens, phase, may_think, may_think and self._is_r1, tools)

    def _turns(self, messages: list[Message], tools: Toolbox | None) -> list[Message]:
        """What any template can render: plain text, from the system, the user and the model."""
        if messages[-1].tool_calls:
            raise InputError("messages end with tool calls. Add their results, with the role tool.")
        turns = self._with_calls_written([self._as_typed(message) for message in messages])
        if tools:
            described = tools.description(self._markup, partial(_typed, self._markers))
            turns.append(Message("system", described))
        return [replace(t, role="user") if t.role == "tool" else t for t in alternating(turns)]

    def _as_typed(self, message: Message) -> Message:
        """Markers inside a message are only text; but templates must see an assistant's tags."""
        strictly = partial(_typed, self._markers)
        typed = partial(_typed, self._all_but_tags) if message.role == "assistant" else strictly
        calls = [
            ToolCall(call.id, strictly(call.name), strictly(call.arguments))
            for call in message.tool_calls
        ]
        content, reasoning = typed(message.content), typed(message.reasoning)
        return replace(message, content=content, reasoning=reasoning, tool_calls=tuple(calls))

    def _with_calls_written(self, messages: list[Message]) -> list[Message]:
        """As plain text, since the official templates' own branches for them lose some."""
        written: list[Message] = []
        order: dict[str, int] = {}
        for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
            if is_result:  # a model can match them to their calls only by their order
                results = sorted(run, key=lambda result: order.get(result.tool_call_id, len(order)))
                text = self._markup.write_results(result.content for result in results)
                written.append(Message("tool" if self._markup.unwanted else "user", text))
                continue
            for message in run:
                if calls := message.tool_calls:
                    order = {call.id: index for index, call in enumerate(calls)}
                    text = self._markup.write_answer(message.content, calls)
                    message = Message("assistant", text)
                written.append(message)
        return written


def _continuation(message: Message, *, thinks: bool) -> str:
    if message.content.lstrip().startswith(THINK):
        return message.content.lstrip()
    if END_THINK in message.content:
        return f"{THINK}\n{message.content}"
    if not message.content:
        return f"{THINK}\n{message.reasoning}"
    return (_closed(message.reasoning) if thinks or message.reasoning else "") + message.content


def _typed(markers: re.Pattern[str], text: str) -> str:
    return markers.sub(lambda match: match[0][0] + TYPED + match[0][1:], text)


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
