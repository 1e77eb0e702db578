"""Multi-head latent attention (MLA), in its absorbed and expanded forms.

The absorbed form projects the queries into the latent space and reads only the cache, which suits
decoding. The expanded form turns the latents into each head's keys and values, which takes a third
of the arithmetic for each pair of tokens, and suits prefill. One online softmax can run through
both.
"""

import torch
import triton.language as tl
from torch import Tensor

from finback.graph.ops import Latent, LatentAttention
from finback.runners.torch.inputs import Inputs
from finback.runners.torch.kernels import launch, split_kv
from finback.runners.torch.kernels.launch import cdiv, kernel, pdl_wait, power_of_two
from finback.runners.torch.kernels.paged_attention import LOG2_E, attend
from finback.runners.torch.kernels.rows import halves
from finback.runners.torch.kernels.small_floats import write_cache
from finback.runners.torch.kernels.split_kv import FLOOR
from finback.runners.torch.plain.mla import by_head
from finback.runners.torch.queries import PROMPT_TILE

_HEADS_AT_ONCE = 8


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
    _latent_rope_and_cache[len(q), cdiv(heads, _HEADS_AT_ONCE)](
        q, q.stride(0), q.stride(1), kv, kv.stride(0), weight, node.epsilon,
        frequencies, node.rope.gain, cache, out, inputs.positions, inputs.slots,
        HEADS=heads, RANK=rank, HALF=len(frequencies), INTERLEAVED=node.latent.interleaved,
        LANES=_HEADS_AT_ONCE, COLUMNS=power_of_two(rank), PAIRS=power_of_two(len(frequencies)),
    )  # fmt: skip
    return out


@kernel()
def _latent_rope_and_cache(
    q, q_stride, head_stride, kv, kv_stride, weight, epsilon, frequencies, gain, cache, out,
    positions, slots,
    HEADS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Applies RoPE to a token's MLA queries, and writes the token's latent to the KV cache.

    Each program rotates LANES heads. Only a token's first program writes its latent.
    """
    STEP: tl.constexpr = 2 if INTERLEAVED else 1
    GAP: tl.constexpr = 1 if INTERLEAVED else HALF
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)[None, :]
    heads = tl.program_id(1) * LANES + tl.arange(0, LANES)[:, None]
    slot = tl.load(slots + row).to(tl.int64)
    real, of_heads = pairs < HALF, (pairs < HALF) & (heads < HEADS)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, real, 0)
    cos, sin = tl.cos(angles) * gain, tl.sin(angles) * gain
    pdl_wait()
    q1, q2 = halves(q + row * q_stride + heads * head_stride + pairs * STEP, GAP, of_heads)
    out += (row * HEADS + heads) * (2 * HALF) + pairs
    tl.store(out, q1 * cos - q2 * sin, of_heads)
    tl.store(out + HALF, q2 * cos + q1 * sin, of_heads)

    if tl.program_id(1) == 0 and slot >= 0:
        kv += row * kv_stride
        cache += slot * (RANK + 2 * HALF)
        columns = tl.arange(0, COLUMNS)
        latent = tl.load(kv + columns, columns < RANK, 0).to(tl.float32)
        gains = tl.load(weight + columns, columns < RANK, 0)
        k1, k2 = halves(kv + RANK + pairs * STEP, GAP, real)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + epsilon)
        write_cache(cache + columns, latent * gains, columns < RANK)
        write_cache(cache + RANK + pairs, k1 * cos - k2 * sin, real)
        write_cache(cache + RANK + HALF + pairs, k2 * cos + k1 * sin, real)


def latent_attention(
    q: Tensor, rotary: Tensor, up: Tensor, cache: Tensor, latent: Latent, inputs: Inputs
) -> Tensor:
    keys, values = up.split([latent.nope_dim, latent.value_dim], 1)
    lse = None
    if inputs.expansions:
        lse = q.new_full(q.shape[:2], FLOOR.value, dtype=torch.float32)
    found = attend(by_head(q, keys), rotary, cache, latent.scale, inputs, lse=lse)
    out = by_head(found, values.mT)
    shape = {"KEYS": 64 if launch.has_large_smem() else 32, "num_stages": 2}
    if q.itemsize == 4:  # or it spills
        shape = {"KEYS": 16, "num_stages": 1, "num_warps": launch.warps(512)}
    for slots, tiles in inputs.expansions:
        latents = _gathered(cache, slots, q.dtype)
        expanded = latents[:, : latent.rank] @ up.flatten(0, 1).T
        _attend_expanded[len(tiles), q.shape[1]](
            q, q.stride(0), q.stride(1), rotary, expanded, latents, out, lse, tiles,
            latent.scale * LOG2_E, **shape, QUERIES=PROMPT_TILE,
            RANK=latent.rank, PLAIN=latent.nope_dim, ROTARY=latent.rope_dim, SIZE=latent.value_dim,
            WIDE=power_of_two(latent.nope_dim, 16), ROPE_TILE=power_of_two(latent.rope_dim, 16),
            COLUMNS=power_of_two(latent.value_dim, 16),
        )  # fmt: skip
    return out.flatten(1)


def _gathered(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    rows = cache.flatten(0, 1).view(torch.uint8).index_select(0, slots.clamp(min=0))
    return rows.view(torch.float8_e4m3fn if cache.itemsize == 1 else cache.dtype).to(dtype)


@kernel()
def _attend_expanded(
    q, q_stride, head_stride, rotary, expanded, latents, out, lse, tiles, scale,
    RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    WIDE: tl.constexpr, ROPE_TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Expanded MLA for one head of one tile. It continues the online softmax that `out` and
    `lse` hold. Long tiles go first."""
    pdl_wait()
    head, count = tl.program_id(1), tl.num_programs(1)
    row, rows, table, position, length = split_kv.fields(
        tiles, tl.num_programs(0) - 1 - tl.program_id(0)
    )
    if rows == 0:
        return

    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    plain, rope_dims = tl.arange(0, WIDE)[None, :], tl.arange(0, ROPE_TILE)[None, :]
    tokens, real = (row + lanes).to(tl.int64), lanes < rows
    heads, inside = tokens * count + head, real[:, None]
    q += tokens[:, None] * q_stride + head * head_stride
    wide = tl.load(q + plain, inside & (plain < PLAIN), 0)
    rest = tl.load(rotary + heads[:, None] * ROTARY + rope_dims, inside & (rope_dims < ROTARY), 0)
    row_max = tl.load(lse + heads, real, FLOOR)
    begun = (row_max > FLOOR)[:, None] & (columns < SIZE)
    sums = tl.load(out + heads[:, None] * SIZE + columns, begun, 0).to(tl.float32)
    row_sum, last = tl.where(row_max > FLOOR, 1.0, 0.0), tl.minimum(position + lanes, length - 1)

    for first in range(0, length, KEYS):
        at = first + tl.arange(0, KEYS)
        index, held = (table + at).to(tl.int64)[:, None], (at < length)[:, None]
        places = expanded + (index * count + head) * (PLAIN + SIZE)
        keys = tl.load(places + plain, held & (plain < PLAIN), 0)
        ends = latents + index * (RANK + ROTARY) + RANK
        shared = tl.load(ends + rope_dims, held & (rope_dims < ROTARY), 0)
        values = tl.load(places + PLAIN + columns, held & (columns < SIZE), 0)
        scores = tl.dot(wide, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(rest, tl.trans(shared), scores, input_precision="ieee")
        seen = at[None, :] <= last[:, None]
        row_max, row_sum, sums = split_kv.online_softmax_update(
            scores * scale, seen, values, row_max, row_sum, sums
        )
    split_kv.store_output(row_max, row_sum, sums, out, lse, heads, real, SIZE)
