"""From a reply's tokens to its reasoning and its answer."""

from collections.abc import Sequence

from finback.text.prompt import Prompt
from finback.text.split import Phase, Splitter
from finback.text.stops import StopMatcher
from finback.text.tokenizer import Tokenizer


class Reader:
    """Decodes, splits, and cuts the answer at a stop string, in constant time per token."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        continues = prompt.phase in (Phase.THOUGHT, Phase.ANSWER)
        self._decoder = tokenizer.decoder(after=prompt.tokens[-1] if continues else None)
        self._splitter = Splitter(prompt.phase)
        self._stops = StopMatcher(stops)
        self._tokens = 0
        self.reasoning_tokens = 0  # its tags included

    @property
    def thinking(self) -> bool:
        return self._splitter.thinking

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def feed(self, token: int) -> tuple[str, str]:
        self._tokens += 1
        was_thinking = self.thinking
        reasoning, answer = self._splitter.feed(self._decoder.feed(token))
        if was_thinking or self.thinking or reasoning:
            self.reasoning_tokens = self._tokens
        return reasoning, self._stops.feed(answer)

    def flush(self) -> tuple[str, str]:
        reasoning, answer = self._splitter.feed(self._decoder.flush())
        held_reasoning, held_answer = self._splitter.flush()
        answer = self._stops.feed(answer + held_answer) + self._stops.flush()
        return reasoning + held_reasoning, answer


class StopGuide:
    """Tells the engine when a stop string has come, so that no token is computed past it."""

    constrains = False

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def masks(self, drafts: Sequence[int]) -> tuple[()]:
        return ()

    def advance(self, token: int) -> bool:
        self._reader.feed(token)
        return self._reader.stopped
