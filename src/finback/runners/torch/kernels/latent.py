"""Latent attention, absorbed: one head of keys, whose first columns are also the values.

A tile of queries is a run of one sequence's heads, token after token, so that one read of a latent
serves them all, and as both key and value. Splitting and merging are those of `paged_attention`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.graph.ops import LatentAttention
from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.kernels import launch
from finback.runners.torch.kernels.launch import cdiv, power_of_two
from finback.runners.torch.kernels.rows import halves
from finback.runners.torch.kernels.small_floats import read_cache, write_cache
from finback.runners.torch.kernels.softmax import FLOOR, Splits, launches, take_in, write_found

_MOST_SPLITS = 32  # each leaves a whole latent for every head
_TILE_BYTES = 32768  # of queries, and of latents


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    weight: Tensor,
    frequencies: Tensor,
    node: LatentAttention,
    cache: Tensor,
    inputs: Inputs,
) -> Tensor:
    out, heads, rank = q.new_empty(q.shape), q.shape[1], node.latent.rank
    _latent_rope_and_cache[(len(q),)](
        q, q.stride(0), q.stride(1), kv, kv.stride(0), weight, node.epsilon,
        frequencies, node.rope.gain, cache, out, inputs.positions, inputs.slots,
        HEADS=heads, RANK=rank, HALF=len(frequencies), INTERLEAVED=node.latent.interleaved,
        LANES=power_of_two(heads), COLUMNS=power_of_two(rank), PAIRS=power_of_two(len(frequencies)),
    )  # fmt: skip
    return out


@triton.jit
def _latent_rope_and_cache(
    q, q_stride, head_stride, kv, kv_stride, weight, epsilon, frequencies, gain, cache, out,
    positions, slots,
    HEADS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    kv += row * kv_stride
    cache += slot * (RANK + 2 * HALF)
    columns = tl.arange(0, COLUMNS)
    latent = tl.load(kv + columns, columns < RANK, 0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + epsilon)
    latent *= tl.load(weight + columns, columns < RANK, 0)
    write_cache(cache + columns, latent, tl.where(columns < RANK, slot, -1) >= 0)

    STEP: tl.constexpr = 2 if INTERLEAVED else 1
    GAP: tl.constexpr = 1 if INTERLEAVED else HALF
    pairs, heads = tl.arange(0, PAIRS)[None, :], tl.arange(0, LANES)[:, None]
    real, of_heads = pairs < HALF, (pairs < HALF) & (heads < HEADS)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, real, 0)
    cos, sin = tl.cos(angles) * gain, tl.sin(angles) * gain
    k1, k2 = halves(kv + RANK + pairs * STEP, GAP, real)
    cached = tl.where(real, slot, -1) >= 0
    write_cache(cache + RANK + pairs, k1 * cos - k2 * sin, cached)
    write_cache(cache + RANK + HALF + pairs, k2 * cos + k1 * sin, cached)
    q1, q2 = halves(q + row * q_stride + heads * head_stride + pairs * STEP, GAP, of_heads)
    out += (row * HEADS + heads) * (2 * HALF) + pairs
    tl.store(out, q1 * cos - q2 * sin, of_heads)
    tl.store(out + HALF, q2 * cos + q1 * sin, of_heads)


def latent_attention(
    absorbed: Tensor, rotary: Tensor, cache: Tensor, scale: float, inputs: Inputs
) -> Tensor:
    out, (_, heads, rank) = torch.empty_like(absorbed), absorbed.shape
    columns = power_of_two(rank, 16)
    tile = power_of_two(_TILE_BYTES // (columns * out.itemsize), 16, PAGE)
    keys = 16 if torch.version.hip and cache.itemsize == 1 else tile  # 32 would spill registers
    for sequences, rows, longest in launches(inputs):
        queries = tile if longest > 1 else power_of_two(heads, 16, tile)
        programs = max(len(sequences), cdiv(rows * heads, queries))
        splits = Splits(out, rows * heads, rank, programs, _MOST_SPLITS)
        _attend_latents[cdiv(longest * heads, queries), len(sequences), splits.count](
            absorbed, rotary, cache, out, splits.parts, splits.masses, inputs.positions,
            inputs.row_starts, inputs.page_starts, inputs.pages, sequences.start, splits.count,
            scale * math.log2(math.e),
            HEADS=heads, RANK=rank, ROTARY=rotary.shape[2], PAGE=PAGE, QUERIES=queries, KEYS=keys,
            COLUMNS=columns, TURNED=power_of_two(rotary.shape[2], 16),
            num_warps=launch.warps(8 * queries), num_stages=launch.stages() - 1,
        )  # fmt: skip
        splits.merge(sequences.start * heads)
    return out


@triton.jit(do_not_specialize=["skipped", "splits"])
def _attend_latents(
    absorbed, rotary, cache, out, parts, masses, positions, row_starts, page_starts, pages,
    skipped, splits, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    sequence, split = skipped + tl.program_id(1), tl.program_id(2)
    pages += tl.load(page_starts + sequence)
    first = tl.load(row_starts + sequence) * HEADS + tl.program_id(0) * QUERIES
    end = tl.minimum(tl.load(row_starts + sequence + 1) * HEADS, first + QUERIES)
    if end <= first:
        return

    heads = first + tl.arange(0, QUERIES)
    real, own = heads < end, tl.load(positions + heads // HEADS, heads < end, -1)
    heads = heads.to(tl.int64)
    columns, turned = tl.arange(0, COLUMNS)[None, :], tl.arange(0, TURNED)[None, :]
    wide = tl.load(absorbed + heads[:, None] * RANK + columns, real[:, None] & (columns < RANK), 0)
    rest = tl.load(rotary + heads[:, None] * ROTARY + turned, real[:, None] & (turned < ROTARY), 0)
    length = tl.load(positions + (end - 1) // HEADS) + 1  # 0 for padding
    span = tl.cdiv(length, splits * KEYS) * KEYS

    peak, mass = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(pages + start // PAGE).to(tl.int64)  # no tile has two
        places = cache + ((page * PAGE + at % PAGE) * (RANK + ROTARY))[:, None]
        written = (at < length)[:, None]
        latents = read_cache(places + columns, written & (columns < RANK), wide.dtype)
        keys = read_cache(places + RANK + turned, written & (turned < ROTARY), wide.dtype)
        scores = tl.dot(rest, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(wide, tl.trans(latents), scores, input_precision="ieee")
        seen = at[None, :] <= own[:, None]
        peak, mass, sums = take_in(scores * scale, seen, latents, peak, mass, sums)

    part = (heads - skipped * HEADS) * splits + split
    write_found(peak, mass, sums, out, heads, parts, masses, part, real, RANK)
