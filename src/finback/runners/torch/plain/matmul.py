"""Matmuls with weights of any encoding."""

import torch
from torch import Tensor

from finback.runners.torch.plain.rows import swiglu
from finback.runners.torch.plain.tiles import decode
from finback.runners.torch.weights import Matrix

_DECODED_AT_ONCE = 1 << 22  # weights


def linear(
    x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, gated: bool = False
) -> Tensor:
    """Returns `x` times the transposed matrix, plus the bias.

    If `gated`, the matrix's rows alternate between gate and up, and SwiGLU is applied.
    """
    if matrix.data.dtype == x.dtype == dtype:
        y = x @ matrix.data.T
    else:
        step, wide = max(1, _DECODED_AT_ONCE // matrix.columns), x.float()
        parts = (slice(start, start + step) for start in range(0, len(matrix), step))
        y = torch.cat([wide @ decode(matrix, part).T for part in parts], 1)
    if bias is not None:
        y = y + bias
    return (swiglu(y[:, 0::2], y[:, 1::2]) if gated else y).to(dtype)
