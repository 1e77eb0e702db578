"""A batch on the device: views of one buffer that never moves, filled by one copy."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from finback.runners.base import NO_INTS, Batch
from finback.runners.torch.device import Device

PAGE = 32
_ALIGNMENT = 4  # ints; Triton compiles a kernel anew for a pointer that is not on 16 bytes


@dataclass(frozen=True)
class Inputs:
    """A row of padding is a sequence of its own, whose position and slot are -1."""

    tokens: Tensor  # ~i stands for drawn[i]
    positions: Tensor
    slots: Tensor  # where each row is cached: its page * PAGE + its place in that page
    row_starts: Tensor
    page_starts: Tensor
    wanted: Tensor | None  # the rows whose logits are needed, unless all are
    pages: Tensor
    sampled: Tensor  # the tokens of the pass before
    given: Tensor  # for an MTP layer, each row's hidden state
    states: Tensor  # where the pass is to leave its own
    singles: int  # how many sequences at the front have one row each
    longest: int  # the most rows of a sequence

    def known_tokens(self) -> Tensor:
        """With the last pass's draws in place of their stand-ins. One that failed is token 0."""
        earlier = self.sampled[(~self.tokens).clamp(min=0)].clamp(min=0)
        return torch.where(self.tokens < 0, earlier, self.tokens)


class Staging:
    """Where a view lies depends on the numbers of rows, sequences and samples alone.

    So a CUDA graph that was captured on one padded batch can be replayed on any other of its size.
    """

    def __init__(self, device: Device, max_rows: int, max_pages: int, state_size: int = 0) -> None:
        self._device = device
        size = 6 * (max_rows + _ALIGNMENT) + max_pages
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self.sampled = torch.zeros(max_rows, dtype=torch.int32, device=device.place)
        self.given, self.states = (
            torch.zeros((max_rows, state_size), dtype=torch.float32, device=device.place)
            for _ in range(2)
        )

    def put(self, batch: Batch, padded_to: int = 0) -> Inputs:
        """With `padded_to`, it takes the shape of a decoding step: every row is wanted, and is a
        sequence of its own. Drafts still see one another, as all are cached before any attends.
        """
        rows, counts = len(batch.tokens), np.diff(batch.row_starts)
        padding = max(0, padded_to - rows)
        tables = np.repeat(batch.page_starts[:-1], counts)
        slots = batch.pages[tables + batch.positions // PAGE] * PAGE + batch.positions % PAGE
        wanted = [each.row for each in batch.to_sample]
        wants_all = wanted == list(range(rows))
        firsts, own_tables = batch.row_starts, batch.page_starts[:-1]
        if padded_to:
            firsts, own_tables = np.arange(rows + 1, dtype=np.int32), tables
            counts, wants_all = np.diff(firsts), True
        fields = [  # the values, how many they are with their padding, and what that holds
            (batch.tokens, rows + padding, 0),
            (batch.positions, rows + padding, -1),
            (slots, rows + padding, -1),
            (firsts, len(counts) + padding + 1, rows + 1 + np.arange(padding)),
            (own_tables, len(counts) + padding, 0),
            (NO_INTS, 0, 0) if wants_all else (np.array(wanted), len(wanted), 0),
        ]
        sizes = [size for _, size, _ in fields]
        *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        host = np.zeros(end + len(batch.pages), np.int32)
        for (values, size, filler), start in zip(fields, starts, strict=True):
            host[start : start + len(values)] = values
            host[start + len(values) : start + size] = filler
        host[end:] = batch.pages
        self._device.send(host, into=self._buffer[: len(host)])

        tokens, positions, places, row_starts, page_starts, chosen = (
            self._buffer[start : start + size] for start, size in zip(starts, sizes, strict=True)
        )
        several = np.flatnonzero(counts > 1)
        return Inputs(
            tokens=tokens,
            positions=positions,
            slots=places,
            row_starts=row_starts,
            page_starts=page_starts,
            wanted=None if wants_all else chosen,
            pages=self._buffer[end:],
            sampled=self.sampled,
            given=self.given[: rows + padding],
            states=self.states[: rows + padding],
            singles=int(several[0]) if len(several) else rows + padding,
            longest=int(counts.max(initial=1)),
        )


def check(batch: Batch, vocabulary: int, page_count: int, last_draws: int, max_rows: int) -> None:
    """A kernel that reads out of bounds would take the GPU's whole context with it."""
    counts, held = np.diff(batch.row_starts), np.diff(batch.page_starts)
    if not len(batch.tokens) == len(batch.positions) == counts.sum() or len(counts) != len(held):
        raise ValueError("the batch's arrays disagree")
    if batch.tokens.min() < -last_draws or batch.tokens.max() >= vocabulary:
        raise ValueError("a token is outside the vocabulary")
    if batch.pages.min() < 0 or batch.pages.max() >= page_count:
        raise ValueError("a page is outside the cache")
    if (batch.positions >= np.repeat(held, counts) * PAGE).any():
        raise ValueError("a position has no page")
    if batch.states:
        rows = batch.states.rows
        if len(rows) != len(batch.tokens) or rows.min() < 0 or rows.max() >= max_rows:
            raise ValueError("a row has no hidden state")
