"""From a reply's tokens to its reasoning, its answer and its calls."""

from collections.abc import Sequence

from finback.text.calls import CallDelta, CallParser
from finback.text.prompt import Prompt
from finback.text.reply import Delta
from finback.text.split import Phase, Splitter, overhang
from finback.text.stops import StopMatcher
from finback.text.tokenizer import END_THINK, Tokenizer

_TAIL = 256  # characters, which is room for any opening of a call


class Reader:
    """Decodes, splits, and cuts the answer at a stop string, in constant time per token."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], *, formatted: bool = False
    ) -> None:
        """A `formatted` answer has no text before its calls."""
        continues = prompt.phase in (Phase.THOUGHT, Phase.ANSWER)
        self._decoder = tokenizer.decoder(after=prompt.tokens[-1] if continues else None)
        self._splitter = Splitter(prompt.phase)
        self.calls: CallParser | None = None
        if tools := prompt.tools:
            self.calls = CallParser(tools.openings, leading=formatted, several=tools.several)
        self._stops = StopMatcher(stops)
        self._tokens = 0
        self.reasoning_tokens = 0  # its tags included
        # The last of the text, tags and all.
        self.tail = "\n" if prompt.phase is Phase.OPENED else ""

    @property
    def thinking(self) -> bool:
        return self._splitter.thinking

    @property
    def calling(self) -> bool:
        return self.calls is not None and self.calls.calling

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def settled(self) -> bool:
        """Whether it is in the middle of neither a character nor a closing tag."""
        return not (self._decoder.holding or overhang(self.tail, [END_THINK]))

    def feed(self, token: int) -> list[Delta]:
        self._tokens += 1
        was_thinking, text = self.thinking, self._decoder.feed(token)
        self.tail = (self.tail + text)[-_TAIL:]
        reasoning, answer = self._splitter.feed(text)
        if was_thinking or self.thinking or reasoning:
            self.reasoning_tokens = self._tokens
        return self._deltas(reasoning, answer, last=False)

    def flush(self) -> list[Delta]:
        reasoning, answer = self._splitter.feed(self._decoder.flush())
        held_reasoning, held_answer = self._splitter.flush()
        return self._deltas(reasoning + held_reasoning, answer + held_answer, last=True)

    def _deltas(self, reasoning: str, answer: str, *, last: bool) -> list[Delta]:
        calls: list[CallDelta] = []
        if self.calls:
            answer, calls = self.calls.feed(answer)
            answer += self.calls.flush() if last else ""
        answer = self._stops.feed(answer)
        answer += self._stops.flush() if last or self.calling else ""
        deltas = [Delta(reasoning=reasoning)] if reasoning else []
        if answer:
            deltas.append(Delta(text=answer))
        return deltas + [Delta(call=call) for call in calls if not self.stopped]
