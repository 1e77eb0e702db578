"""Causal attention over the paged cache, with a running softmax.

A tile of queries is some tokens of one sequence, each with all the heads of a group, so the group
shares one read of its keys and values.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.kernels import launch
from finback.runners.torch.kernels.launch import cdiv, power_of_two
from finback.runners.torch.kernels.small_floats import read_cache
from finback.runners.torch.kernels.softmax import FLOOR, Splits, launches, take_in, write_found

_MOST_SPLITS = 64
_TILE_BYTES = 16384  # of queries, of keys and of values, so that any card's shared memory has room


def attention(q: Tensor, cache: Tensor, scale: float, inputs: Inputs) -> Tensor:
    out, kv_heads, size = torch.empty_like(q), cache.shape[2], cache.shape[-1]
    heads, columns = q.shape[1] // size, power_of_two(size, 16)
    tile = power_of_two(_TILE_BYTES // (columns * q.itemsize), 16, 64)
    for sequences, rows, longest in launches(inputs):
        queries = power_of_two(heads // kv_heads, 16 if longest == 1 else tile)
        tokens = queries // (heads // kv_heads)
        programs = kv_heads * max(len(sequences), cdiv(rows, tokens))
        splits = Splits(out, rows * heads, size, programs, _MOST_SPLITS)
        _attend[cdiv(longest, tokens), len(sequences), kv_heads * splits.count](
            q, cache, out, splits.parts, splits.masses, inputs.positions, inputs.row_starts,
            inputs.page_starts, inputs.pages, sequences.start, splits.count,
            scale * math.log2(math.e),
            KV_HEADS=kv_heads, GROUP=heads // kv_heads, SIZE=size, PAGE=PAGE,
            QUERIES=queries, KEYS=tile, COLUMNS=columns, num_stages=launch.stages(),
        )  # fmt: skip
        splits.merge(sequences.start * heads)
    return out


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

    peak, mass = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(pages + at // PAGE, at < length, 0).to(tl.int64)
        places = (((page * 2 * KV_HEADS + kv_head) * PAGE + at % PAGE) * SIZE)[:, None] + columns
        written = (at < length)[:, None] & (columns < SIZE)  # the rest of a page may hold NaN
        keys = read_cache(cache + places, written, queries.dtype)
        values = read_cache(cache + places + KV_HEADS * PAGE * SIZE, written, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        peak, mass, sums = take_in(scores, at[None, :] <= own[:, None], values, peak, mass, sums)

    part = (heads - skipped * KV_HEADS * GROUP) * splits + split
    write_found(peak, mass, sums, out, heads, parts, masses, part, real, SIZE)
