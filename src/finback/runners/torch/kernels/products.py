"""Products with weights of any encoding: for one row, for a few, and for a prompt."""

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


def _launch_one_row(
    x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, gated: bool
) -> None:
    """Programs are a few rows high, so that even a small matrix is read by the whole card."""
    run, height = run_of(matrix), 8 if len(matrix) >= 32 * launch.ENOUGH_PROGRAMS else 4
    per_warp = len(matrix) * 32 * run * matrix.encoding.bits // 8
    warps = power_of_two(min(cdiv(_IN_FLIGHT, per_warp), cdiv(matrix.columns, 32 * run)), 2, 16)
    _one_row[(cdiv(len(matrix), height),)](
        x, bias, out, len(matrix), **described(matrix),
        GATED=gated, HEIGHT=height, RUN=run, RUNS=32 * warps, num_warps=warps,
    )  # fmt: skip


def _launch_tiles(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, gated: bool) -> None:
    """Where the tiles are too few to fill the card, the columns are split among several."""
    count = power_of_two(len(x), 16, 128)
    height = 128 if count == 128 else 64
    columns = (128 if count <= 32 else 64) * 2 // max(x.itemsize, matrix.data.itemsize)
    grid, tiles = (cdiv(len(x), count), cdiv(len(matrix), height)), cdiv(matrix.columns, columns)
    wanted = launch.ENOUGH_PROGRAMS * (2 if count <= 32 else 1) // (grid[0] * grid[1])
    span = cdiv(tiles, max(1, min(wanted, tiles // 2, _MOST_SPLITS)))
    splits = cdiv(tiles, span)
    parts = x.new_empty((splits, len(x), len(matrix)), dtype=torch.float32) if splits > 1 else None
    _tiles[(*grid, splits)](
        x, x.stride(0), len(x), bias, out, parts, span, len(matrix), **described(matrix),
        GATED=gated, COUNT=count, HEIGHT=height, COLUMNS=columns,
        num_warps=height // 16, num_stages=launch.stages(),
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
    BITS: tl.constexpr, BLOCK: tl.constexpr,
    GATED: tl.constexpr, HEIGHT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """A thread takes one run of each row, so nothing crosses threads until the end."""
    rows = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), height - 1)
    sums = tl.zeros((HEIGHT, RUNS), tl.float32)
    for tile in range(tl.cdiv(columns, RUNS * RUN)):
        at = tile * (RUNS * RUN) + tl.arange(0, RUNS * RUN)
        inputs = tl.reshape(tl.load(x + at, at < columns, 0), (1, RUNS, RUN))
        values, scale = read_runs(
            data, scales, zeros, width, columns, rows, tile, BITS, BLOCK, RUN, RUNS
        )
        sums += tl.sum(values * inputs.to(tl.float32), 2) * scale
    _finish(tl.sum(sums, 1)[None, :], 0, 1, tl.program_id(0), bias, out, height, GATED)


@triton.jit(do_not_specialize=["count", "span"])
def _tiles(
    x, stride, count, bias, out, parts, span, height, data, scales, zeros, width, columns,
    BITS: tl.constexpr, BLOCK: tl.constexpr,
    GATED: tl.constexpr, COUNT: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """COUNT tokens by HEIGHT rows of weights, over `span` tiles of columns."""
    first, band, split = tl.program_id(0) * COUNT, tl.program_id(1), tl.program_id(2)
    tokens, rows = first + tl.arange(0, COUNT), band * HEIGHT + tl.arange(0, HEIGHT)
    # Past an edge the last row is read again, which keeps those masks out of the loop.
    x += tl.minimum(tokens, count - 1).to(tl.int64)[:, None] * stride
    read = tl.minimum(rows, height - 1)
    sums = tl.zeros((COUNT, HEIGHT), tl.float32)
    for tile in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(columns, COLUMNS))):
        at = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + at, at < columns, 0)
        weights = read_tile(data, scales, zeros, width, read, tile, BITS, BLOCK, COLUMNS)
        sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
    if parts is None:
        _finish(sums, first, count, band, bias, out, height, GATED)
    else:
        places = (split * count + tokens)[:, None] * height + rows[None, :]
        tl.store(parts + places, sums, (tokens < count)[:, None] & (rows < height)[None, :])


@triton.jit(do_not_specialize=["splits", "count"])
def _sum_parts(
    parts, splits, count, bias, out, height,
    GATED: tl.constexpr, SPLITS: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    token, band = tl.program_id(0), tl.program_id(1)
    split, rows = tl.arange(0, SPLITS)[:, None], band * HEIGHT + tl.arange(0, HEIGHT)[None, :]
    places = (split * count + token) * height + rows
    sums = tl.sum(tl.load(parts + places, (split < splits) & (rows < height), 0), 0)
    _finish(sums[None, :], token, count, band, bias, out, height, GATED)


@triton.jit
def _finish(sums, first, count, band, bias, out, height, GATED: tl.constexpr):
    """Adds the bias to a tile of [token, row], takes SwiGLU of its pairs if asked, and stores."""
    HEIGHT: tl.constexpr = sums.shape[1]
    if bias is not None:
        rows = band * HEIGHT + tl.arange(0, HEIGHT)[None, :]
        sums += tl.load(bias + rows, rows < height, 0)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], HEIGHT // 2, 2)))
        results, width = silu_times(gate, up), height // 2
    else:
        results, width = sums, height
    tokens = first + tl.arange(0, results.shape[0])[:, None]
    at = band * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    tl.store(out + tokens.to(tl.int64) * width + at, results, (tokens < count) & (at < width))
