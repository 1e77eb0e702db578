"""From a reply's tokens to its reasoning, its answer and its calls."""

from collections.abc import Sequence

from finback.chat.formats.base import Parts, Phase
from finback.chat.prompt import Prompt, PromptBuilder
from finback.generation.calls import CallParser
from finback.generation.events import Delta
from finback.generation.split import TagReader
from finback.generation.stops import StopMatcher
from finback.tokenizer.tokenizer import partial_match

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
        format, tools = prompter.format, prompt.tools
        self._end_think, self._markers = format.end_think, prompter.tokenizer.marker_texts
        self._decode = prompter.tokenizer.decode
        self._end_token = prompter.tokenizer.marker_ids.get(format.end_think)
        self._deltas: list[Delta] = []
        own = format.reader(prompt.phase, has_tools=bool(tools)) if prompt.is_chat else None
        self.calls: CallParser | None = None  # if they must be found within the answer
        if tools and not own:
            self.calls = CallParser(
                tools.openings, tools.parameters, leading=formatted, several=tools.several
            )
        self._reader = own or TagReader(
            prompt.phase, format, self.calls, prompter.tokenizer.markers
        )
        self._stops = StopMatcher(stops)
        self._tokens = 0
        self.reasoning_tokens = 0  # its tags included
        # The last of the text, tags and all.
        self.tail = format.padding if prompt.phase is Phase.OPENED else ""

    @property
    def thinking(self) -> bool:
        return self._reader.phase in (Phase.OPENED, Phase.THOUGHT)

    @property
    def undecided(self) -> bool:
        """Whether its text so far may yet turn out to open a thought."""
        return self._reader.phase is Phase.START

    @property
    def calling(self) -> bool:
        return self._reader.calling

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
        in_tag = self._end_token is None and partial_match(self.tail, [self._end_think])
        return not (self._decoder.holding or in_tag)

    def would_end_thought(self, token: int) -> bool:
        if self._end_token is not None:
            return token == self._end_token
        return self._end_think in self.tail[1 - len(self._end_think) :] + self._decode([token])

    def feed(self, token: int) -> None:
        self._tokens += 1
        was_thinking, text = self.thinking, self._decoder.feed(token)
        self.tail = (self.tail + text)[-_TAIL:]
        parts = self._reader.feed(text, self._markers.get(token, "") if text else "")
        if was_thinking or self.thinking or parts.reasoning:
            self.reasoning_tokens = self._tokens
        self._add(parts, last=False)

    def flush(self) -> None:
        self._add(self._reader.feed(self._decoder.flush()), last=False)
        self._add(self._reader.flush(), last=True)

    def take(self) -> list[Delta]:
        """What has become certain since the last call."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add(self, parts: Parts, *, last: bool) -> None:
        reasoning, answer, calls = parts
        answer = self._stops.feed(answer)
        answer += self._stops.flush() if last or self.calling else ""
        self._deltas += [Delta(reasoning=reasoning)] if reasoning else []
        self._deltas += [Delta(text=answer)] if answer else []
        self._deltas += [Delta(call=call) for call in calls if not self.stopped]
