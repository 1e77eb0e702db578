"""Split-KV attention: divides the work equally among programs, however long the sequences are.

The key blocks that all tiles need are laid end to end, and each program takes an equal run of them,
as in stream-K. So a program may finish many short tiles, or compute a part of one long tile. Only
its first and last tile can be partial, and a second kernel merges those.
"""

import triton
import triton.language as tl

from finback.runners.torch import queries
from finback.runners.torch.kernels.launch import kernel, pdl_wait

FLOOR = tl.constexpr(-1e30)  # a maximum below every score, from which -inf can still be subtracted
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
    """Divides the key blocks of all query tiles equally among the programs.

    With the blocks laid end to end, returns each tile's start, each tile's end, and the number of
    blocks for each program.
    """
    index = tl.arange(0, TILES)
    keys = tl.load(tiles + index * _FIELDS + _KEYS, index < count, 0)
    positions = tl.load(tiles + index * _FIELDS + _POSITION, index < count, 0)
    steps = tl.cdiv(keys, KEYS) - first_seen(positions, WINDOW) // KEYS
    ends = tl.cumsum(steps, 0)
    return ends - steps, ends, tl.maximum(tl.cdiv(tl.sum(steps), programs), 1)


@triton.jit
def part_of(program, is_first, kv_head, lanes, WIDTH: tl.constexpr):
    """Returns the indices at which a program stores a partial attention result.

    Each program has two places: one for a tile that it starts, and one for a tile that it
    continues.
    """
    return ((2 * program + is_first) * tl.num_programs(2) + kv_head).to(tl.int64) * WIDTH + lanes


@triton.jit
def heads_of(row, kv_head, lanes, GROUP: tl.constexpr):
    """Returns the flat [token, head] index of each query in a tile.

    `lanes` numbers the queries: the first token's heads in one GQA group, then the next token's.
    """
    tokens = (row + lanes // GROUP).to(tl.int64)
    return (tokens * tl.num_programs(2) + kv_head) * GROUP + lanes % GROUP


@triton.jit
def online_softmax_update(scores, seen, values, row_max, row_sum, sums):
    """Adds one block of keys to an online softmax. The scores are logarithms to base 2."""
    scores = tl.where(seen, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), sums


@triton.jit
def store_output(row_max, row_sum, sums, out, lse, places, real, SIZE: tl.constexpr):
    """Stores attention's output, and the log-sum-exp by which partial outputs can be merged."""
    columns = tl.arange(0, sums.shape[1])[None, :]
    row_sum = tl.where(row_sum == 0, 1, row_sum)  # it saw no key, which its maximum shows
    means = sums * (1 / row_sum)[:, None]
    tl.store(out + places[:, None] * SIZE + columns, means, real[:, None] & (columns < SIZE))
    if lse is not None:
        tl.store(lse + places, row_max + tl.log2(row_sum), real)


@kernel("count", "programs")
def merge_parts(
    parts, part_lse, out, lse, tiles, count, programs,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, TILES: tl.constexpr, COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Merges the partial attention results of query tiles that were split among programs.

    Program (n, i, head) merges the i-th QUERIES queries of the n-th split tile. It does nothing if
    there are no such queries.
    """
    starts, ends, span = lay_out(tiles, count, programs, WINDOW, KEYS, TILES)
    is_split, index = ends > (starts // span + 1) * span, tl.arange(0, TILES)
    tile = tl.sum((tl.cumsum(is_split.to(tl.int32), 0) <= tl.program_id(0)).to(tl.int32))
    start, end = (
        tl.sum(tl.where(index == tile, starts, 0)),
        tl.sum(tl.where(index == tile, ends, 0)),
    )
    row, rows, _, _, _ = fields(tiles, tl.minimum(tile, count - 1))
    program, kv_head = start // span, tl.program_id(2)
    pdl_wait()
    if end == 0 or tl.program_id(1) * QUERIES >= rows * GROUP:
        return

    lanes, columns = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, COLUMNS)
    real, last = lanes < rows * GROUP, tl.cdiv(end, span)
    row_max, row_sum = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for first in range(program, last, PARTS):
        others = first + tl.arange(0, PARTS)[:, None]
        places = part_of(others, others == program, kv_head, lanes[None, :], WIDTH)
        held = (others < last) & real[None, :]
        logs = tl.load(part_lse + places, held, float("-inf"))
        within = held[:, :, None] & (columns < SIZE)[None, None, :]
        found = tl.load(parts + places[:, :, None] * SIZE + columns[None, None, :], within, 0)
        new_max = tl.maximum(row_max, tl.max(logs, 0))
        weights, rescale = tl.exp2(logs - new_max[None, :]), tl.exp2(row_max - new_max)
        sums = sums * rescale[:, None] + tl.sum(found * weights[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
    store_output(row_max, row_sum, sums, out, lse, heads_of(row, kv_head, lanes, GROUP), real, SIZE)
