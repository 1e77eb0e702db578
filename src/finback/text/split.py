"""Telling the thought from the answer, in text that arrives in arbitrary pieces."""

from collections.abc import Iterable
from enum import IntEnum, auto

from finback.text.tokenizer import END_THINK, THINK


class Phase(IntEnum):
    START = auto()  # the model may open a thought, or answer straight away
    OPENED = auto()  # a thought is open, and has no text yet
    THOUGHT = auto()
    CLOSED = auto()  # the thought is over, and the answer has no text yet
    ANSWER = auto()


class Splitter:
    """Works on text, so a tag may be one token or several. The newlines around tags are dropped."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._held = ""

    @property
    def thinking(self) -> bool:
        return self.phase in (Phase.OPENED, Phase.THOUGHT)

    def feed(self, text: str) -> tuple[str, str]:
        """What is now certain to be reasoning, and what to be answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self.phase <= Phase.OPENED:
            # Also after a prompt that opened the thought: some models write the tag once more.
            while text.lstrip().startswith(THINK):
                text, self.phase = text.lstrip().removeprefix(THINK), Phase.OPENED
            if THINK.startswith(text.lstrip()):
                self._held = text
                return "", ""
            text = text.lstrip("\n")
            self.phase = Phase.THOUGHT if self.phase is Phase.OPENED else Phase.CLOSED
        if self.phase is Phase.THOUGHT:
            thought, tag, text = text.partition(END_THINK)
            reasoning = thought[: len(thought) - (0 if tag else overhang(thought, [END_THINK]))]
            reasoning = reasoning.rstrip("\n")
            if not tag:
                self._held = thought[len(reasoning) :]
                return reasoning, ""
            self.phase = Phase.CLOSED
        if self.phase is Phase.CLOSED:
            if not text.strip():
                self._held = text
                return reasoning, ""
            blank = text[: len(text) - len(text.lstrip())]
            text, self.phase = text[blank.rfind("\n") + 1 :], Phase.ANSWER
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        """What was held as the possible start of a tag."""
        held, self._held = self._held, ""
        if self.phase is Phase.THOUGHT:
            return held.rstrip("\n"), ""
        return (held.strip(), "") if self.thinking else ("", held.strip())


def overhang(text: str, targets: Iterable[str]) -> int:
    """The length of the longest end of `text` that is the beginning of a target."""
    longest = 0
    for target in targets:
        start = text.find(target[0], max(0, len(text) - len(target) + 1))
        while start >= 0 and not target.startswith(text[start:]):
            start = text.find(target[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest
