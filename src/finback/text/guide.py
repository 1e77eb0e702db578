"""All that the engine must know of a reply's text: where it stops, when its thought ends, and what
its answer may say."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from finback.engine.request import Guide
from finback.runners.base import Mask
from finback.text.calls import Openings
from finback.text.loops import AnswerLoopWatch
from finback.text.prompt import Prompt
from finback.text.reader import Reader
from finback.text.split import Phase
from finback.text.thought import Ending, Thought, ends_sentence
from finback.text.tokenizer import END_THINK, THINK, Tokenizer

if TYPE_CHECKING:
    from finback.text.grammar import Grammar

# For a thought that is cut in mid-sentence. benchmarks/closing.py compares it with others.
CLOSING_PHRASE = "\n\nTime is up. I will give my best answer now, briefly."

_MOST_WAITED = 8  # tokens, for a character or a tag to be whole


class ReplyGuide(Guide):
    """The `grammar` binds from the answer's start; or, with `openings`, during calls."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        reader: Reader,
        thought: Thought,
        ends: Collection[int],
        grammar: "Grammar | None" = None,
        openings: Openings | None = None,
        *,
        max_tokens: int,
        answer_loops: AnswerLoopWatch | None = None,
    ) -> None:
        self.thought = thought
        self.cut: Ending | None = None  # why the thought was closed for the model
        self.looped = False  # whether the answer was ended for repeating itself
        self._max_tokens, self._answer_loops = max_tokens, answer_loops
        self._tokenizer, self._reader, self._ends = tokenizer, reader, ends
        self._compiled, self._openings = grammar, openings
        self._binds_answer = grammar is not None and openings is None
        self._forced: deque[int] = deque()
        self._waited = 0
        if prompt.must_think or (prompt.may_think and self._binds_answer):
            self._force(f"{THINK}\n")
        if prompt.phase is Phase.CLOSED:
            self._ban_tags()
        self._bind()

    @cached_property
    def _grammar(self) -> "Grammar | None":
        """Copied only once the reply runs, so that those in the queue take no memory for it."""
        return self._compiled and self._compiled.copy()

    def masks(self, drafts: Sequence[int]) -> Sequence[Mask]:
        return self._grammar.masks(drafts) if self._grammar else ()

    def steer(self, drawn: int) -> int | None:
        if not (self._forced or self.constrains):
            if self._reader.thinking:
                self._consider_closing(drawn)
            elif self._grammar and self._openings:
                self._stop_at_opening(drawn, self._grammar, self._openings)
        return self._forced.popleft() if self._forced else None

    def advance(self, token: int) -> bool:
        was_thinking, calls = self._reader.thinking, self._reader.calls
        self._reader.feed(token)
        if self._openings and calls and calls.opened and self._grammar:
            self._grammar.restart(calls.opened)
        elif self.constrains and self._grammar and self._grammar.advance(token):
            return True
        if self._reader.thinking:
            self.thought.note(token)
        elif was_thinking and self._binds_answer and not self._forced:
            self._force("\n\n")  # as the model is used to, and no part of the answer
        elif self._answer_loops:
            self.looped = self._answer_loops.feed(token)
        self._bind()
        return self._reader.stopped or self.looped or bool(calls and calls.done)

    def _bind(self) -> None:
        reached = self._reader.calling if self._openings else not self._reader.thinking
        self.constrains = self._compiled is not None and reached and not self._forced

    def _consider_closing(self, drawn: int) -> None:
        reader, following = self._reader, self._tokenizer.decode([drawn])
        if END_THINK in reader.tail[1 - len(END_THINK) :] + following:
            return
        why = self.thought.due(reader.reasoning_tokens, reader.tail, following)
        if drawn in self._ends and self._binds_answer:  # it would end with no answer at all
            why = why or "model"
        elif why and not reader.settled and self._waited < _MOST_WAITED:
            self._waited, why = self._waited + 1, None
        if why:
            self.cut = why
            phrase = self._phrase(following) if why != "model" else ""
            gap = "" if (reader.tail + phrase).endswith("\n") else "\n"
            self._force(f"{phrase}{gap}{END_THINK}\n\n")
            self._ban_tags()

    def _phrase(self, following: str) -> str:
        """Left out where it would take much of the room that the answer has."""
        room = self._max_tokens - self._reader.reasoning_tokens
        has_room = room >= 4 * len(self._tokenizer.encode(CLOSING_PHRASE))
        return (
            CLOSING_PHRASE if has_room and not ends_sentence(self._reader.tail, following) else ""
        )

    def _stop_at_opening(self, drawn: int, grammar: "Grammar", openings: Openings) -> None:
        """Cuts short a token that would run on past a call's opening, against the grammar."""
        before = self._reader.tail
        text = before + self._tokenizer.decode([drawn])
        for found in openings.pattern.finditer(text):
            if len(before) < found.end() < len(text) and not grammar.restart(openings.spelt(found)):
                self._force(text[len(before) : found.end()])
                return

    def _force(self, text: str) -> None:
        self._forced.extend(self._tokenizer.encode(text))

    def _ban_tags(self) -> None:
        """A model whose thought was closed for it tends to close it once more."""
        tags = (self._tokenizer.encode(tag) for tag in (THINK, END_THINK))
        self.banned = [tokens[0] for tokens in tags if len(tokens) == 1]
