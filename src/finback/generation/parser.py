"""From a reply's tokens to its reasoning, its answer and its calls."""

from collections.abc import Sequence

from finback.chat.openings import partial_match
from finback.chat.prompt import Phase, Prompt, PromptBuilder
from finback.generation.calls import CallParser
from finback.generation.events import CallDelta, Delta
from finback.generation.split import ThoughtSplitter
from finback.generation.stops import StopMatcher

_TAIL = 256  # characters, which is room for any opening of a call


class ReplyParser:
    """Decodes, splits, and cuts the answer at a stop string, in constant time per token."""

    def __init__(
        self,
        prompter: PromptBuilder,
        prompt: Prompt,
        stops: Sequence[str],
        *,
        formatted: bool = False,
    ) -> None:
        """A `formatted` answer has no text before its calls."""
        continues = prompt.phase in (Phase.THOUGHT, Phase.ANSWER)
        self._decoder = prompter.tokenizer.decoder(
            prompt.tokens[-1] if continues else None, prompter.hidden
        )
        self._splitter = ThoughtSplitter(prompt.phase, prompter.format)
        self._end_think = prompter.format.end_think
        self._deltas: list[Delta] = []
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
    def undecided(self) -> bool:
        """Whether its text so far may yet turn out to open a thought."""
        return self._splitter.phase is Phase.START

    @property
    def calling(self) -> bool:
        return self.calls is not None and self.calls.calling

    @property
    def stopped(self) -> bool:
        return bool(self.stop)

    @property
    def stop(self) -> str:
        """The stop string that it has met, if any."""
        return self._stops.stopped

    @property
    def at_boundary(self) -> bool:
        """Whether it is in the middle of neither a character nor a closing tag."""
        return not (self._decoder.holding or partial_match(self.tail, [self._end_think]))

    def feed(self, token: int) -> None:
        self._tokens += 1
        was_thinking, text = self.thinking, self._decoder.feed(token)
        self.tail = (self.tail + text)[-_TAIL:]
        reasoning, answer = self._splitter.feed(text)
        if was_thinking or self.thinking or reasoning:
            self.reasoning_tokens = self._tokens
        self._add(reasoning, answer, last=False)

    def flush(self) -> None:
        reasoning, answer = self._splitter.feed(self._decoder.flush())
        held_reasoning, held_answer = self._splitter.flush()
        self._add(reasoning + held_reasoning, answer + held_answer, last=True)

    def take(self) -> list[Delta]:
        """What has become certain since the last call."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add(self, reasoning: str, answer: str, *, last: bool) -> None:
        calls: list[CallDelta] = []
        if self.calls:
            answer, calls = self.calls.feed(answer)
            answer += self.calls.flush() if last else ""
        answer = self._stops.feed(answer)
        answer += self._stops.flush() if last or self.calling else ""
        self._deltas += [Delta(reasoning=reasoning)] if reasoning else []
        self._deltas += [Delta(text=answer)] if answer else []
        self._deltas += [Delta(call=call) for call in calls if not self.stopped]
