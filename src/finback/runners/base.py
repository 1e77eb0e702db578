"""The seam between the engine and whatever computes the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Bytes, Floats

Ints: TypeAlias = NDArray[np.int32]
Mask: TypeAlias = Ints  # token t is allowed if bit t % 32 of word t // 32 is set

NO_INTS: Ints = np.empty(0, np.int32)

# Why sampling may give no token.
NOT_FINITE = (
    "The model computed logits that are not finite. Try -p fp32; "
    "if that fails too, its weights are damaged."
)
NOTHING_ALLOWED = (
    "The request's options together allow no token here. Beside a form or tools, leave out "
    "min_tokens, min_length and no_repeat_ngram_size."
)


@dataclass(frozen=True)
class Sampling:
    """A request's settings with nothing left unset."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 0  # the last tokens that penalties count; 0 is all
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0  # below 2**64
    logprobs: int | None = None
    logprobs_after_penalties: bool = False
    min_length: int = 0  # of the prompt and the reply together
    no_repeat_ngram_size: int = 0

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(slots=True)
class SamplerInput:
    """A token to be sampled after one row of the batch."""

    row: int
    position: int  # of the new token; the noise depends on it and on the seed alone
    sampling: Sampling
    history: Ints  # the tokens that penalties count, or nothing if there is no penalty
    prompt_length: int  # how many of those are the prompt's
    banned: Ints
    keep_logits: bool = False
    given: int | None = None  # a prompt's token, to report with its logprob in place of a sample
    # For a draft's row: the earlier input that must sample this token. If it does not, a runner
    # may skip the row.
    parent: int = -1
    draft: int = 0


class States(NamedTuple):
    """For an MTP layer: each row's hidden state, as a row of the last pass of the model that it
    belongs to, or of its own."""

    rows: Ints
    own: bool


@dataclass(slots=True)
class Batch:
    """Some consecutive tokens from each of several sequences.

    Sequence s owns the rows from row_starts[s] up to row_starts[s + 1], and the page table from
    page_starts[s] up to page_starts[s + 1]. A negative token, ~i, stands for output i of the batch
    before; only a runner that `overlaps` is given one.
    """

    tokens: Ints
    positions: Ints
    row_starts: Ints
    pages: Ints
    page_starts: Ints
    copies: Sequence[tuple[int, int]]  # (from, to) pages, copied in this order before the pass
    to_sample: Sequence[SamplerInput]
    states: States | None = None
    # For the native runner's trees of drafts. A row follows its parent and sees only the rows on
    # its path, but a sequence's rows are still cached at consecutive slots.
    parents: Ints | None = None
    # (from, to) slots, as page * page_size + index. They are copied in order, before the pages are.
    moves: Sequence[tuple[int, int]] = ()
    # For a runner that has window pages: the sliding layers' table, laid out as `pages` is. Window
    # pages are numbered on from the last page, here and in copies and moves. An entry that no row's
    # window reaches may be -1.
    window_pages: Ints | None = None

    @property
    def row_counts(self) -> Ints:
        """Of each sequence. Every step asks, and `np.diff` takes several times as long."""
        return self.row_starts[1:] - self.row_starts[:-1]


class Window(NamedTuple):
    """How many window pages the engine needs. They hold the cache of sliding layers alone."""

    size: int  # in positions; the widest, if layers differ
    page_size: int
    max_rows: int

    @property
    def sequence_pages(self) -> int:
        """For each running sequence. Its window and its rows may each end within a page."""
        return -(-self.size // self.page_size) + 2

    @property
    def step_pages(self) -> int:
        """Beyond those, for all the rows of a step."""
        return self.max_rows // self.page_size


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities, before penalties, bias and temperature."""

    token: int
    logprob: float
    top: Mapping[int, float]  # likeliest first


@dataclass(slots=True)
class SamplerOutput:
    token: int
    logprobs: Logprobs | None = None
    logits: Floats | None = None
    fault: str | None = None  # why there is no token; the batch's other outputs are valid


class Runner(Protocol):
    @property
    def page_size(self) -> int: ...

    @property
    def page_count(self) -> int: ...

    @property
    def max_rows(self) -> int: ...

    @property
    def overlaps(self) -> bool:
        """Whether one more pass may be submitted before the last is collected, with no masks."""

    def submit(self, batch: Batch) -> Any:
        """Starts a forward pass, and returns a handle on it."""

    def collect(self, handle: Any, masks: Mapping[int, Mask]) -> list[SamplerOutput]:
        """Samples that pass's tokens. Masks go by the index in `to_sample`."""

    def close(self) -> None: ...


class PageAccess(Protocol):
    """Of a runner whose cache is in this process's memory."""

    def rearrange(
        self, moves: Sequence[tuple[int, int]], copies: Sequence[tuple[int, int]]
    ) -> None:
        """Makes a batch's moves and copies ahead of it."""

    def page(self, page: int) -> list[Bytes]:
        """Its bytes in each layer, to read or to write."""


Runners: TypeAlias = Mapping[str, Runner]  # "model", and "drafter" if there is one
