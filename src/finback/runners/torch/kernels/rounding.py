"""Quantises a matmul's input to FP8, so that the matrix units can take FP8 or MXFP4 weights.

Each row has a scale for each tile of columns, as DeepSeek trained R1. Small batches leave the units
idle, so they also multiply the FP8 rounding residual, and lose almost nothing.
"""

import torch
import triton.language as tl
from torch import Tensor

from finback.quant.small_floats import Fp8
from finback.runners.torch.kernels.launch import cdiv, kernel, pdl_wait
from finback.runners.torch.kernels.small_floats import from_e4m3, to_e4m3
from finback.runners.torch.weights import Matrix

FEW_ROWS = 64  # up to this many rows for a matrix, the residual is multiplied too
_AT_ONCE = 1024  # columns


def block_for(matrix: Matrix) -> int:
    return (isinstance(matrix.encoding, Fp8) and matrix.encoding.block) or 128


def rounded(x: Tensor, matrix: Matrix, rows_each: int) -> tuple[Tensor, Tensor]:
    """Returns FP8 codes as [row, value or residual, column], and scales as [row, block]."""
    block, terms = block_for(matrix), 2 if rows_each <= FEW_ROWS else 1
    blocks = cdiv(x.shape[1], block)
    kind = matrix.data.dtype if matrix.encoding.bits == 8 else torch.float8_e4m3fn
    codes = x.new_empty((len(x), terms, blocks * block), dtype=kind)
    scales = x.new_empty((len(x), blocks), dtype=torch.float32)
    _round[len(x), cdiv(x.shape[1], _AT_ONCE)](
        x, x.stride(0), x.shape[1], codes, scales, blocks,
        TERMS=terms, BLOCK=block, BLOCKS=_AT_ONCE // block,
    )  # fmt: skip
    return codes, scales


@kernel()
def _round(
    x, stride, columns, codes, scales, count,
    TERMS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    at = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * stride + at, at < columns, 0).to(tl.float32)
    # A sum keeps the NaN that a maximum would drop.
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / 448 + tl.sum(values, 1) * 0
    values /= scale[:, None]
    for term in tl.static_range(TERMS):
        nearest = to_e4m3(values)
        places = codes + (row * TERMS + term) * count * BLOCK + at
        tl.store(places, nearest.to(codes.dtype.element_ty, bitcast=True), at < count * BLOCK)
        values -= from_e4m3(nearest)
    if codes.dtype.element_ty == tl.float8e4b8:  # e4m3fnuz, to which a code is worth half
        scale *= 2
    tl.store(scales + row * count + blocks, scale, blocks < count)
