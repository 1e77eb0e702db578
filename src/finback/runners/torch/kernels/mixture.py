"""All of a layer's routed experts in four launches, whose sizes follow from the count of rows.

So the host never learns who chose what, and a graph can be captured. A row and one of its choices
are a pair. Pairs are listed by expert, so that a tile of them shares one read of the weights, and
each has its own row of results, so that the last sum has one order.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch.kernels.launch import cdiv, power_of_two
from finback.runners.torch.kernels.matmul import (
    finish,
    one_row_shape,
    row_sums,
    tile_shape,
    tile_sums,
)
from finback.runners.torch.kernels.tiles import described
from finback.runners.torch.weights import Matrix

_CHUNK = 1024  # pairs that are listed at once, and columns that are summed


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, shared: Tensor
) -> Tensor:
    (rows, each), lists = chosen.shape, None
    if rows > 1:
        # No row chooses an expert twice, so no list is longer than the rows are many.
        lists = chosen.new_empty((len(down.data), rows)), chosen.new_empty(len(down.data))
        _list_pairs[(len(down.data),)](chosen, rows * each, *lists, rows, CHUNK=_CHUNK)
    hidden = _product(x, gate_up, chosen, lists, gated=True)
    results, out = _product(hidden, down, chosen, lists, gated=False), x.new_empty(x.shape)
    _combine[rows, cdiv(out.shape[1], _CHUNK)](
        results, chosen, weights, shared, shared.stride(0), out, out.shape[1],
        EACH=each, COLUMNS=_CHUNK,
    )  # fmt: skip
    return out


def _product(
    x: Tensor, matrix: Matrix, chosen: Tensor, lists: tuple[Tensor, Tensor] | None, *, gated: bool
) -> Tensor:
    """A row for each pair, from an `x` that has one for each row or for each pair."""
    pairs, count, height = chosen.numel(), len(matrix.data), len(matrix)
    out = x.new_empty((pairs, height // (1 + gated)))
    steps = matrix.data.stride(0), 0 if matrix.scales is None else matrix.scales.stride(0)
    common = described(matrix) | {"GATED": gated, "SHARING": pairs // len(x)}
    if lists is None:
        shape = one_row_shape(matrix, pairs)
        _experts_of_one_row[cdiv(height, shape["HEIGHT"]), pairs](
            x, x.stride(0), chosen, out, height, *steps, **common, **shape
        )
        return out
    shape = tile_shape(x, matrix, cdiv(pairs, count))
    # At most, since each expert's last tile may hold a single pair.
    tiles = (pairs + min(count, pairs) * (shape["COUNT"] - 1)) // shape["COUNT"]
    _expert_tiles[tiles, cdiv(height, shape["HEIGHT"])](
        x, x.stride(0), *lists, len(chosen), pairs, out, height, *steps, **common, **shape,
        EXPERTS=count, LANES=power_of_two(count),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["pairs", "rows"])
def _list_pairs(chosen, pairs, lists, lengths, rows, CHUNK: tl.constexpr):
    expert, length = tl.program_id(0), 0
    for start in range(0, pairs, CHUNK):
        at = start + tl.arange(0, CHUNK)
        own = (tl.load(chosen + at, at < pairs, -1) == expert).to(tl.int32)
        tl.store(lists + expert * rows + length + tl.cumsum(own, 0) - 1, at, own > 0)
        length += tl.sum(own)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["width"])
def _experts_of_one_row(
    x, stride, chosen, out, height, data_step, scale_step, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    GATED: tl.constexpr, SHARING: tl.constexpr,
    HEIGHT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    strip, pair = tl.program_id(0), tl.program_id(1)
    expert = tl.load(chosen + pair).to(tl.int64)
    if expert < 0:
        return
    if scales is not None:
        scales += expert * scale_step
    if zeros is not None:
        zeros += expert * scale_step
    sums = row_sums(
        x + pair // SHARING * stride, strip, height, data + expert * data_step, scales, zeros,
        width, columns, BITS, BLOCK, BAND, TURNS, HEIGHT, RUN, RUNS,
    )  # fmt: skip
    finish(sums, pair + tl.arange(0, 1), pair + 1, strip, None, out, height, GATED)


@triton.jit(do_not_specialize=["rows", "pairs"])
def _expert_tiles(
    x, stride, lists, lengths, rows, pairs, out, height, data_step, scale_step,
    data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    GATED: tl.constexpr, SHARING: tl.constexpr, EXPERTS: tl.constexpr, LANES: tl.constexpr,
    COUNT: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The lists are cut into tiles, one after the other. A program first finds whose it has."""
    tile, strip, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    tiles = tl.cdiv(tl.load(lengths + lanes, lanes < EXPERTS, 0), COUNT)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return
    at = (tile - tl.sum(tl.where(earlier, tiles, 0))) * COUNT + tl.arange(0, COUNT)
    length = tl.load(lengths + expert)
    own = tl.load(lists + expert * rows + tl.minimum(at, length - 1))
    if scales is not None:
        scales += expert * scale_step
    if zeros is not None:
        zeros += expert * scale_step
    sums = tile_sums(
        x, stride, own // SHARING, strip, 0, tl.cdiv(columns, COLUMNS),
        height, data + expert * data_step, scales, zeros, width, columns,
        BITS, BLOCK, BAND, TURNS, HEIGHT, COLUMNS,
    )  # fmt: skip
    finish(sums, tl.where(at < length, own, pairs), pairs, strip, None, out, height, GATED)


@triton.jit
def _combine(
    results, chosen, weights, shared, stride, out, width, EACH: tl.constexpr, COLUMNS: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(shared + row * stride + at, at < width, 0).to(tl.float32)
    for rank in tl.static_range(EACH):
        pair = row * EACH + rank
        computed = at < tl.where(tl.load(chosen + pair) < 0, 0, 1) * width
        result = tl.load(results + pair * width + at, computed, 0).to(tl.float32)
        total += result * tl.load(weights + pair)
    tl.store(out + row * width + at, total, at < width)
