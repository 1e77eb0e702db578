"""A request, and what the engine says about it."""

from array import array
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

from finback.runners.base import Drawn, Mask, Sampling

FinishReason = Literal["stop", "length", "abort"]


class Guide:
    """Whatever about a request depends on text. It is called on the engine's thread.

    It hears only of tokens that stand, so it never has to be rolled back.
    """

    # Whether it masks for now. While it does not, the next step may begin before it has been asked.
    constrains = False
    banned: Sequence[int] = ()  # may change only as it steers

    def masks(self, drafts: Sequence[int]) -> Sequence[Mask]:
        """The tokens that may come next, and then after each draft, as far as those are allowed."""
        return ()

    def steer(self, drawn: int) -> int | None:
        """A token to stand in place of the one that was drawn."""
        return None

    def advance(self, token: int) -> bool:
        """Takes the next token, and says whether the reply ends with it."""
        return False


@dataclass(frozen=True)
class Beams:
    width: int
    returns: int
    length_penalty: float
    early_stopping: bool


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    score: float
    finish_reason: FinishReason


@dataclass(slots=True)
class Update:
    time: float  # by time.perf_counter
    drawn: Drawn | None = None
    finish_reason: FinishReason | None = None  # set on a request's last update
    error: Exception | None = None
    hypotheses: Sequence[Hypothesis] = ()  # all that a beam search has to say, best first
    of_prompt: bool = False  # `drawn` scores a token of the prompt, and adds none to the reply


class Request:
    """Prefill and decode are one thing: computing `tokens` from `computed` to their end."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        max_tokens: int,
        stop_tokens: Collection[int] = (),
        guide: Guide | None = None,
        score_prompt: bool = False,
        beams: Beams | None = None,
        salt: str = "",
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.stop_tokens = stop_tokens
        self.guide = guide
        self.scores_prompt = score_prompt  # with max_tokens 0, it does only that
        self.keep_logits = False
        self.beams = beams
        self.salt = salt  # only requests with the same one share cached pages
        self.leader: Request | None = None  # of the same prompt, whose prefill is worth waiting for
        # Of a beam's step: pages that went idle after this time are its siblings' parents.
        self.spares_since: float | None = None
        # Called on the engine's thread, so it must be quick and must not raise.
        self.listener: Callable[[Update], None] = lambda _: None

        self.arrival: float | None = None  # by time.perf_counter
        self.started: float | None = None  # when it first left the queue
        self.pages: list[int] = []
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.unscored = len(prompt) - 1 if score_prompt else 0  # the prompt's last so many
        self.cached_tokens: int | None = None  # of the prompt, those found in the cache
        self.drafted = self.accepted = 0  # guesses at its tokens that were checked, and that stood
        self.finished = False

    def with_seed(self, seed: int) -> "Request":
        """Another for this prompt. Neither may have been submitted."""
        twin = copy(self)
        twin.tokens, twin.pages = self.tokens[:], []
        twin.sampling = replace(self.sampling, seed=seed)
        return twin

    def follow(self, leader: "Request") -> None:
        """Leaves it to the leader to compute the prompt, and to score it."""
        self.leader, self.scores_prompt, self.unscored = leader, False, 0

    def step(self, tokens: Sequence[int], sampling: Sampling, spares_since: float) -> "Request":
        """A request for the one token that follows these in a reply to this prompt."""
        step = Request(
            self.tokens, sampling, max_tokens=len(tokens) + 1, stop_tokens=self.stop_tokens
        )
        step.tokens.extend(tokens)
        step.spares_since, step.salt = spares_since, self.salt
        return step

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed, and so cannot come from the cache."""
        return len(self.tokens) - 1 - self.unscored

    @property
    def can_run_ahead(self) -> bool:
        """Whether its next step can be prepared without knowing what this one draws."""
        reads_history = self.sampling.penalizes or self.sampling.no_repeat_ngram_size
        return not (reads_history or self.unscored or (self.guide and self.guide.constrains))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length
