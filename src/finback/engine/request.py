"""A request, and what the engine says about it."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

from finback.engine.drafts import DraftTree
from finback.runners.base import Mask, SamplerOutput, Sampling

FinishReason = Literal["stop", "length", "abort"]


class Guide:
    """Whatever about a request depends on text. It is called on the engine's thread.

    It is given only accepted tokens, never a draft, so it needs no rollback.
    """

    # Whether a grammar applies now. While none does, steps may overlap.
    constrains = False
    banned: Sequence[int] = ()  # may change only when it forces a token

    def masks(self, drafts: DraftTree) -> Mapping[int, Mask]:
        """The tokens that may follow the root, and each draft that is allowed."""
        return {}

    def steer(self, sampled: int) -> int | None:
        """A token to force in place of the sampled one."""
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
    sampled: SamplerOutput | None = None
    finish_reason: FinishReason | None = None  # set on a request's last update
    error: Exception | None = None
    hypotheses: Sequence[Hypothesis] = ()  # all that a beam search has to say, best first
    of_prompt: bool = False  # `sampled` scores a token of the prompt, and adds none to the reply


def ignore(update: Update) -> None:
    pass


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
        # For a beam's step: pages released after this time hold the other beams, so keep them.
        self.keeps_pages_since: float | None = None
        # Called on the engine's thread, so it must be quick and must not raise.
        self.listener: Callable[[Update], None] = ignore

        self.arrival: float | None = None  # by time.perf_counter
        self.started: float | None = None  # when it first left the queue
        self.pages: list[int] = []
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.unscored = len(prompt) - 1 if score_prompt else 0  # prompt tokens left to score
        self.cached_tokens: int | None = None  # of the prompt, those found in the cache
        self.drafted = self.accepted = 0  # draft tokens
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

    def step(
        self, tokens: Sequence[int], sampling: Sampling, keeps_pages_since: float
    ) -> "Request":
        """A request for the one token that follows these in a reply to this prompt."""
        step = Request(
            self.tokens, sampling, max_tokens=len(tokens) + 1, stop_tokens=self.stop_tokens
        )
        step.tokens.extend(tokens)
        step.keeps_pages_since, step.salt = keeps_pages_since, self.salt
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
        """Whether its next step can be prepared without knowing the token of this one."""
        reads_history = self.sampling.penalizes or self.sampling.no_repeat_ngram_size
        return not (reads_history or self.unscored or (self.guide and self.guide.constrains))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length
