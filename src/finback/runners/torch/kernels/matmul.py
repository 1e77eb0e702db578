"""Matmuls with weights of any encoding: for one row, for a few, and for a prompt."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch.kernels import launch
from finback.runners.torch.kernels.launch import cdiv, power_of_two
from finback.runners.torch.kernels.rows import silu_times, swiglu
from finback.runners.torch.kernels.tiles import described, read_runs, read_tile, run_of
from finback.runners.torch.weights import Matrix

_MOST_SPLITS = 16
_IN_FLIGHT = 3_000_000  # bytes that must be on their way at once to keep an H100's memory busy


def linear(
    x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, gated: bool = False
) -> Tensor:
    if len(x) > 1 and matrix.data.dtype == x.dtype == dtype:  # what the BLAS is made for
        y = torch.nn.functional.linear(x, matrix.data, None if bias is None else bias.to(dtype))
        return swiglu(y[:, 0::2], y[:, 1::2]) if gated else y
    out = x.new_empty((len(x), len(matrix) // (1 + gated)), dtype=dtype)
    (_launch_one_row if len(x) == 1 else _launch_tiles)(x, matrix, bias, out, gated)
    return out


def one_row_shape(matrix: Matrix, at_once: int = 1) -> dict[str, int]:
    """Programs are a few rows high, so that even a small matrix is read by the whole card."""
    run, rows = run_of(matrix), len(matrix) * at_once
    per_warp = rows * 32 * run * matrix.encoding.bits // 8
    warps = power_of_two(min(cdiv(_IN_FLIGHT, per_warp), cdiv(matrix.columns, 32 * run)), 2, 16)
    height = 8 if rows >= 32 * launch.ENOUGH_PROGRAMS else 4
    return {"HEIGHT": height, "RUN": run, "RUNS": 32 * warps, "num_warps": warps}


def tile_shape(x: Tensor, matrix: Matrix, tokens: int) -> dict[str, int]:
    count = power_of_two(tokens, 16, 128)
    height = 128 if count == 128 else 64
    columns = (128 if count <= 32 else 64) * 2 // max(x.itemsize, matrix.data.itemsize)
    shape = {"COUNT": count, "HEIGHT": height, "COLUMNS": columns}
    return shape | {"num_warps": height // 16, "num_stages": launch.stages()}


def _launch_one_row(
    x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, gated: bool
) -> None:
    shape = one_row_shape(matrix)
    _one_row[(cdiv(len(matrix), shape["HEIGHT"]),)](
        x, bias, out, len(matrix), **described(matrix), **shape, GATED=gated
    )


def _launch_tiles(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, gated: bool) -> None:
    """Where the tiles are too few to fill the card, the columns are split among several."""
    shape = tile_shape(x, matrix, len(x))
    grid = cdiv(len(x), shape["COUNT"]), cdiv(len(matrix), shape["HEIGHT"])
    tiles = cdiv(matrix.columns, shape["COLUMNS"])
    wanted = launch.ENOUGH_PROGRAMS * (2 if shape["COUNT"] <= 32 else 1) // (grid[0] * grid[1])
    span = cdiv(tiles, max(1, min(wanted, tiles // 2, _MOST_SPLITS)))
    splits = cdiv(tiles, span)
    parts = x.new_empty((splits, len(x), len(matrix)), dtype=torch.float32) if splits > 1 else None
    _tiles[(*grid, splits)](
        x, x.stride(0), len(x), bias, out, parts, span, len(matrix), **described(matrix), **shape,
        GATED=gated,
    )  # fmt: skip
    if parts is not None:
        _sum_parts[(len(x), cdiv(len(matrix), 256))](
            parts, splits, len(x), bias, out, len(matrix),
            GATED=gated, SPLITS=power_of_two(splits, 4), HEIGHT=256, num_warps=2,
        )  # fmt: skip


# Told that rows are aligned, Triton gives a thread four words of one row, and its inputs must then
# pass through shared memory.
@triton.jit(do_not_specialize=["width"])
def _one_row(
    x, bias, out, height, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    GATED: tl.constexpr, HEIGHT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    strip = tl.program_id(0)
    sums = row_sums(
        x, strip, height, data, scales, zeros, width, columns,
        BITS, BLOCK, BAND, TURNS, HEIGHT, RUN, RUNS,
    )  # fmt: skip
    finish(sums, tl.arange(0, 1), 1, strip, bias, out, height, GATED)


@triton.jit
def row_sums(
    x, strip, height, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    HEIGHT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """A thread takes one run of each row of the strip, so nothing crosses threads until the end."""
    rows = tl.minimum(strip * HEIGHT + tl.arange(0, HEIGHT), height - 1)
    sums = tl.zeros((HEIGHT, RUNS), tl.float32)
    for tile in range(tl.cdiv(columns, RUNS * RUN)):
        at = tile * (RUNS * RUN) + tl.arange(0, RUNS * RUN)
        inputs = tl.reshape(tl.load(x + at, at < columns, 0), (1, RUNS, RUN))
        values, scale = read_runs(
            data, scales, zeros, width, columns, rows, tile, BITS, BLOCK, BAND, TURNS, RUN, RUNS
        )
        sums += tl.sum(values * inputs.to(tl.float32), 2) * scale
    return tl.sum(sums, 1)[None, :]


@triton.jit(do_not_specialize=["count", "span"])
def _tiles(
    x, stride, count, bias, out, parts, span, height, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    GATED: tl.constexpr, COUNT: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """COUNT tokens by a strip of HEIGHT rows of weights, over `span` tiles of columns."""
    strip, split = tl.program_id(1), tl.program_id(2)
    tokens = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    stop = tl.minimum((split + 1) * span, tl.cdiv(columns, COLUMNS))
    sums = tile_sums(
        x, stride, tl.minimum(tokens, count - 1), strip, split * span, stop,
        height, data, scales, zeros, width, columns, BITS, BLOCK, BAND, TURNS, HEIGHT, COLUMNS,
    )  # fmt: skip
    if parts is None:
        finish(sums, tokens, count, strip, bias, out, height, GATED)
    else:
        finish(sums, tokens, count, strip, None, parts + split * count * height, height, False)


@triton.jit
def tile_sums(
    x, stride, tokens, strip, start, stop, height, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TURNS: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Past an edge the last row or token is read again, which keeps those masks out of the loop."""
    x += tokens.to(tl.int64)[:, None] * stride
    rows = tl.minimum(strip * HEIGHT + tl.arange(0, HEIGHT), height - 1)
    sums = tl.zeros((tokens.shape[0], HEIGHT), tl.float32)
    for tile in range(start, stop):
        at = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + at, at < columns, 0)
        weights = read_tile(
            data, scales, zeros, width, rows, tile, BITS, BLOCK, BAND, TURNS, COLUMNS
        )
        sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["splits", "count"])
def _sum_parts(
    parts, splits, count, bias, out, height,
    GATED: tl.constexpr, SPLITS: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    token, strip = tl.program_id(0), tl.program_id(1)
    split, rows = tl.arange(0, SPLITS)[:, None], strip * HEIGHT + tl.arange(0, HEIGHT)[None, :]
    places = (split * count + token) * height + rows
    sums = tl.sum(tl.load(parts + places, (split < splits) & (rows < height), 0), 0)
    finish(sums[None, :], token + tl.arange(0, 1), count, strip, bias, out, height, GATED)


@triton.jit
def finish(sums, tokens, count, strip, bias, out, height, GATED: tl.constexpr):
    """Adds the bias to a tile of [token, row], takes SwiGLU of its pairs if asked, and stores."""
    HEIGHT: tl.constexpr = sums.shape[1]
    if bias is not None:
        rows = strip * HEIGHT + tl.arange(0, HEIGHT)[None, :]
        sums += tl.load(bias + rows, rows < height, 0)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], HEIGHT // 2, 2)))
        results, width = silu_times(gate, up), height // 2
    else:
        results, width = sums, height
    tokens = tokens[:, None]
    at = strip * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    tl.store(out + tokens.to(tl.int64) * width + at, results, (tokens < count) & (at < width))
