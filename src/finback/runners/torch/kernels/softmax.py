"""The running softmax of both kinds of attention.

Where tiles of queries are too few to fill the card, as in decoding, a sequence is split among
several programs, and a second kernel merges what they found.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch.inputs import Inputs
from finback.runners.torch.kernels import launch
from finback.runners.torch.kernels.launch import cdiv, power_of_two

FLOOR = tl.constexpr(-1e30)  # a peak below every score, from which -inf can still be subtracted


def launches(inputs: Inputs) -> Iterator[tuple[range, int, int]]:
    """Some sequences, their rows, and the most rows of one.

    Streams that are decoding come first in a batch, and get a launch that suits them. So in either
    launch, the first row has the first sequence's number.
    """
    singles, sequences = inputs.singles, len(inputs.page_starts)
    if singles:
        yield range(singles), singles, 1
    if singles < sequences:
        yield range(singles, sequences), len(inputs.tokens) - singles, inputs.longest


class Splits:
    """Room for what the parts of each sequence find, for so many heads in all rows together."""

    def __init__(self, out: Tensor, heads: int, size: int, programs: int, most: int) -> None:
        self._out, self._heads, self._size = out, heads, size
        self.count = max(1, min(launch.ENOUGH_PROGRAMS // programs, most))
        self.parts = self.masses = None
        if self.count > 1:
            self.parts = out.new_empty((heads, self.count, size), dtype=torch.float32)
            self.masses = out.new_empty((heads, self.count), dtype=torch.float32)

    def merge(self, first_head: int) -> None:
        if (count := self.count) > 1:
            columns = power_of_two(self._size, 16, 128)
            _merge[self._heads, cdiv(self._size, columns)](
                self.parts, self.masses, self._out, first_head, count, SIZE=self._size,
                SPLITS=4 if count <= 4 else 16 if count <= 16 else 64, COLUMNS=columns,
            )  # fmt: skip


@triton.jit
def take_in(scores, seen, values, peak, mass, sums):
    """One more tile of keys. The scores are logarithms to base 2."""
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(weights, 1), sums


@triton.jit
def write_found(peak, mass, sums, out, heads, parts, masses, part, real, SIZE: tl.constexpr):
    columns = tl.arange(0, sums.shape[1])[None, :]
    within = real[:, None] & (columns < SIZE)
    mass = tl.where(mass == 0, 1, mass)  # it saw no key, and its peak says so
    if parts is None:
        tl.store(out + heads[:, None] * SIZE + columns, sums / mass[:, None], within)
    else:
        tl.store(masses + part, peak + tl.log2(mass), real)
        tl.store(parts + part[:, None] * SIZE + columns, sums / mass[:, None], within)


@triton.jit(do_not_specialize=["skipped", "splits"])
def _merge(
    parts, masses, out, skipped, splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The mean of one head's parts, weighted by their masses, which come as logarithms."""
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part, real = head * splits + split, split < splits
    logs = tl.load(masses + part, real, float("-inf"))
    found = tl.load(parts + part[:, None] * SIZE + columns, real[:, None] & (columns < SIZE), 0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(found * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (skipped + head) * SIZE + columns, merged, columns < SIZE)
