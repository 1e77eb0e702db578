"""Sharing attention's work equally, however long the sequences are.

The steps over keys that all tiles need are laid end to end, and each program takes an equal run of
them. So a program may finish many short tiles, or hold a part of one long tile. Only its first and
its last can be parts, and a second kernel merges those.
"""

import triton
import triton.language as tl

from finback.runners.torch import queries
from finback.runners.torch.kernels.launch import follow, kernel

FLOOR = tl.constexpr(-1e30)  # a peak below every score, from which -inf can still be subtracted
_ROW, _ROWS, _TABLE, _POSITION, _KEYS = map(tl.constexpr, queries.FIELDS)
_FIELDS = tl.constexpr(len(queries.FIELDS))


@triton.jit
def fields(tiles, tile):
    tiles += tile * _FIELDS
    row, rows, table = tl.load(tiles + _ROW), tl.load(tiles + _ROWS), tl.load(tiles + _TABLE)
    return row, rows, table, tl.load(tiles + _POSITION), tl.load(tiles + _KEYS)


@triton.jit
def first_seen(position, WINDOW: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0


@triton.jit
def lay_out(tiles, count, programs, WINDOW: tl.constexpr, KEYS: tl.constexpr, TILES: tl.constexpr):
    """The steps at which each tile starts and ends, and how many each program takes."""
    index = tl.arange(0, TILES)
    keys = tl.load(tiles + index * _FIELDS + _KEYS, index < count, 0)
    positions = tl.load(tiles + index * _FIELDS + _POSITION, index < count, 0)
    steps = tl.cdiv(keys, KEYS) - first_seen(positions, WINDOW) // KEYS
    ends = tl.cumsum(steps, 0)
    return ends - steps, ends, tl.maximum(tl.cdiv(tl.sum(steps), programs), 1)


@triton.jit
def part_of(program, is_first, kv_head, lanes, WIDTH: tl.constexpr):
    """Where a program leaves its part of a tile that starts with it, or of one that goes on."""
    return ((2 * program + is_first) * tl.num_programs(2) + kv_head).to(tl.int64) * WIDTH + lanes


@triton.jit
def heads_of(row, kv_head, lanes, GROUP: tl.constexpr):
    """A tile's queries go token by token, each with the heads of one group."""
    tokens = (row + lanes // GROUP).to(tl.int64)
    return (tokens * tl.num_programs(2) + kv_head) * GROUP + lanes % GROUP


@triton.jit
def take_in(scores, seen, values, peak, mass, sums):
    """One step of the running softmax. The scores are logarithms to base 2."""
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(weights, 1), sums


@triton.jit
def write_found(peak, mass, sums, out, masses, places, real, SIZE: tl.constexpr):
    """The mean of the values, and the logarithm of its mass, by which it can be merged."""
    columns = tl.arange(0, sums.shape[1])[None, :]
    mass = tl.where(mass == 0, 1, mass)  # it saw no key, and its peak says so
    means = sums * (1 / mass)[:, None]
    tl.store(out + places[:, None] * SIZE + columns, means, real[:, None] & (columns < SIZE))
    if masses is not None:
        tl.store(masses + places, peak + tl.log2(mass), real)


@kernel("count", "programs")
def merge_parts(
    parts, part_masses, out, masses, tiles, count, programs,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, TILES: tl.constexpr, COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Some queries of the nth tile that was split among programs, if so many were."""
    starts, ends, span = lay_out(tiles, count, programs, WINDOW, KEYS, TILES)
    is_split, index = ends > (starts // span + 1) * span, tl.arange(0, TILES)
    tile = tl.sum((tl.cumsum(is_split.to(tl.int32), 0) <= tl.program_id(0)).to(tl.int32))
    start, end = (
        tl.sum(tl.where(index == tile, starts, 0)),
        tl.sum(tl.where(index == tile, ends, 0)),
    )
    row, rows, _, _, _ = fields(tiles, tl.minimum(tile, count - 1))
    program, kv_head = start // span, tl.program_id(2)
    follow()
    if end == 0 or tl.program_id(1) * QUERIES >= rows * GROUP:
        return

    lanes, columns = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, COLUMNS)
    real, last = lanes < rows * GROUP, tl.cdiv(end, span)
    peak, mass = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for first in range(program, last, PARTS):
        others = first + tl.arange(0, PARTS)[:, None]
        places = part_of(others, others == program, kv_head, lanes[None, :], WIDTH)
        held = (others < last) & real[None, :]
        logs = tl.load(part_masses + places, held, float("-inf"))
        within = held[:, :, None] & (columns < SIZE)[None, None, :]
        found = tl.load(parts + places[:, :, None] * SIZE + columns[None, None, :], within, 0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - higher[None, :]), tl.exp2(peak - higher)
        sums = sums * fade[:, None] + tl.sum(found * weights[:, :, None], 0)
        peak, mass = higher, mass * fade + tl.sum(weights, 0)
    write_found(peak, mass, sums, out, masses, heads_of(row, kv_head, lanes, GROUP), real, SIZE)
