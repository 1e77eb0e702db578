"""Causal attention over the paged cache, with a running softmax.

A tile of queries is some tokens of one sequence, each with all the heads of a group, so the group
shares one read of its keys and values. Where tiles are too few to fill the card, as in decoding,
the sequence is split among several programs, and a second kernel merges what they found.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.kernels import launch
from finback.runners.torch.kernels.launch import cdiv, power_of_two

_MOST_SPLITS = 64
_TILE_BYTES = 16384  # of queries, of keys and of values, so that any card's shared memory has room
_FLOOR = tl.constexpr(-1e30)  # a peak below every score, from which -inf can still be subtracted


def attention(q: Tensor, cache: Tensor, scale: float, inputs: Inputs) -> Tensor:
    """Streams that are decoding come first in a batch, and get a launch that suits them."""
    out, singles, sequences = torch.empty_like(q), inputs.singles, len(inputs.page_starts)
    if singles:
        _launch(q, cache, scale, inputs, out, range(singles), singles, 1)
    if singles < sequences:
        rest = range(singles, sequences)
        _launch(q, cache, scale, inputs, out, rest, len(q) - singles, inputs.longest)
    return out


def _launch(
    q: Tensor,
    cache: Tensor,
    scale: float,
    inputs: Inputs,
    out: Tensor,
    sequences: range,
    rows: int,
    longest: int,
) -> None:
    """The sequences before these have one row each, so the first row has the first's number."""
    kv_heads, size = cache.shape[2], cache.shape[-1]
    heads, columns = q.shape[1] // size, power_of_two(size, 16)
    tile = power_of_two(_TILE_BYTES // (columns * q.itemsize), 16, 64)
    queries = power_of_two(heads // kv_heads, 16 if longest == 1 else tile)
    tokens = queries // (heads // kv_heads)
    programs = kv_heads * max(len(sequences), cdiv(rows, tokens))
    splits = max(1, min(launch.ENOUGH_PROGRAMS // programs, _MOST_SPLITS))
    parts = masses = None
    if splits > 1:
        parts = q.new_empty((rows, heads, splits, size), dtype=torch.float32)
        masses = q.new_empty((rows, heads, splits), dtype=torch.float32)
    _attend[cdiv(longest, tokens), len(sequences), kv_heads * splits](
        q, cache, out, parts, masses, inputs.positions, inputs.row_starts, inputs.page_starts,
        inputs.pages, sequences.start, splits, scale * math.log2(math.e),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, SIZE=size, PAGE=PAGE,
        QUERIES=queries, KEYS=tile, COLUMNS=columns, num_stages=launch.stages(),
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](
            parts, masses, out, sequences.start * heads, splits,
            SIZE=size, SPLITS=4 if splits <= 4 else 16 if splits <= 16 else 64, COLUMNS=columns,
        )  # fmt: skip


@triton.jit(do_not_specialize=["skipped", "splits"])
def _attend(
    q, cache, out, parts, masses, positions, row_starts, page_starts, pages, skipped, splits, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = QUERIES // GROUP
    sequence = skipped + tl.program_id(1)
    kv_head, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    pages += tl.load(page_starts + sequence)
    first = tl.load(row_starts + sequence) + tl.program_id(0) * TOKENS
    count = tl.minimum(tl.load(row_starts + sequence + 1) - first, TOKENS)
    if count <= 0:
        return

    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    rows, real = first + lanes // GROUP, lanes < count * GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    within = real[:, None] & (columns < SIZE)
    queries = tl.load(q + heads[:, None] * SIZE + columns, within, 0)
    own = tl.load(positions + rows, real, -1)
    length = tl.load(positions + first + count - 1) + 1  # 0 for padding
    span = tl.cdiv(length, splits * KEYS) * KEYS

    peak, mass = tl.full((QUERIES,), _FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(pages + at // PAGE, at < length, 0).to(tl.int64)
        places = (((page * 2 * KV_HEADS + kv_head) * PAGE + at % PAGE) * SIZE)[:, None] + columns
        written = (at < length)[:, None] & (columns < SIZE)  # the rest of a page may hold NaN
        keys = tl.load(cache + places, written, 0)
        values = tl.load(cache + places + KV_HEADS * PAGE * SIZE, written, 0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(at[None, :] <= own[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee"
        )

    mass = tl.where(mass == 0, 1, mass)  # it saw no key, and its peak says so
    if parts is None:
        tl.store(out + heads[:, None] * SIZE + columns, sums / mass[:, None], within)
    else:
        part = (heads - skipped * KV_HEADS * GROUP) * splits + split
        tl.store(masses + part, peak + tl.log2(mass), real)
        tl.store(parts + part[:, None] * SIZE + columns, sums / mass[:, None], within)


@triton.jit(do_not_specialize=["skipped", "splits"])
def _merge(
    parts, masses, out, skipped, splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The mean of one head's parts, weighted by their masses, which come as logarithms."""
    head, split, columns = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, SPLITS),
        tl.arange(0, COLUMNS),
    )
    part, real = head * splits + split, split < splits
    logs = tl.load(masses + part, real, float("-inf"))
    found = tl.load(parts + part[:, None] * SIZE + columns, real[:, None] & (columns < SIZE), 0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(found * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (skipped + head) * SIZE + columns, merged, columns < SIZE)
