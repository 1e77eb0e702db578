"""From the controls that a user sets to a request's reader and guide."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from finback.engine.request import Request
from finback.errors import InputError
from finback.params import SamplingParams
from finback.text.calls import Openings
from finback.text.guide import ReplyGuide
from finback.text.loops import AnswerLoopWatch, LoopWatch
from finback.text.prompt import Prompt
from finback.text.reader import Reader
from finback.text.split import Phase
from finback.text.thought import Ending, Thought
from finback.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from finback.text.grammar import Grammar, Vocabulary

_ANSWER_TOKENS = 1024  # kept free for the answer, or a quarter of the room if that is less
# The model picks its own tokens even for text that is fixed, so no mask calls our tokenizer.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'


class Rules(NamedTuple):
    grammar: "Grammar | None"
    openings: Openings | None  # what it waits for, where a call may come anywhere or not at all


class Steering:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Sequence[int]) -> None:
        """The first of the `ends` is the one that a grammar ends with."""
        self._tokenizer, self._vocab_size, self._ends = tokenizer, vocab_size, ends
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()

    def vocabulary(self) -> "Vocabulary":
        from finback.text.grammar import Vocabulary

        with self._lock:
            if self._vocabulary is None:
                if not self._ends:
                    raise InputError("The model has no end token, which a grammar needs.")
                self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size, self._ends[0])
            return self._vocabulary

    def reader(self, prompt: Prompt, params: SamplingParams) -> Callable[[], Reader]:
        return partial(Reader, self._tokenizer, prompt, params.stops, formatted=params.formats)

    def guide(
        self, request: Request, prompt: Prompt, params: SamplingParams, room: int, rules: Rules
    ) -> ReplyGuide | None:
        """`room` is what the prompt leaves of the context."""
        if params.offers_tools and not prompt.tools:
            raise InputError("tools need a chat, in whose prompt they are described.")
        constrains = params.formats or prompt.tools
        if request.beams:  # they are cut at a stop string afterwards
            if constrains or params.think_seconds or params.budget is not None:
                raise InputError("Beam search takes no format, tools or limit on thinking.")
            return None
        if not (constrains or params.stop or prompt.phase is not Phase.ANSWER):
            return None
        limits: dict[Ending, int] = {}
        if params.budget is not None:
            limits["budget"] = min(params.budget, 2 * room)  # a float must be able to hold it
        if request.max_tokens == room and not params.ignore_eos:
            limits["context"] = room - min(_ANSWER_TOKENS, room // 4)
        watches = params.close_loops and not params.ignore_eos
        loops = LoopWatch(self._tokenizer.decode) if watches else None
        is_unbounded = watches and params.max_tokens is None and prompt.phase is not Phase.ANSWER
        return ReplyGuide(
            self._tokenizer,
            prompt,
            self.reader(prompt, params)(),
            Thought(limits, params.think_seconds, loops),
            self._ends,
            *rules,
            max_tokens=request.max_tokens,
            answer_loops=AnswerLoopWatch(self._tokenizer.decode) if is_unbounded else None,
        )

    def rules(self, prompt: Prompt, params: SamplingParams) -> Rules:
        """Compiled once, for any number of replies."""
        if not (params.formats or prompt.tools):
            return Rules(None, None)
        from finback.text.grammar import Grammar, lark_format

        tools, form = prompt.tools, lark_format(params)
        waits = bool(tools and not tools.required and not form)
        rules, starts, names = [], [], []
        if tools:
            rules.append(tools.lark(self._tokenizer))
            starts, names = ["calls", "bare_call"] if waits else ["calls"], ["schema of a tool"]
        if form and not (tools and tools.required):
            rules.append(f"answer: {form[1]}")
            starts, names = [*starts, "answer"], [form[0], *names]
        source = "\n".join([_ANY_SPELLING, f"start: {' | '.join(starts)}", *rules])
        grammar = Grammar(self.vocabulary(), "lark", source, " or ".join(names))
        return Rules(grammar, tools.openings if tools and waits else None)
