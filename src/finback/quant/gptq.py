"""GPTQ, which compensates each column's rounding error in the columns that are rounded later.

This is the LDL form (Chee et al., QuIP), which needs one Cholesky factorisation and no inverse.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Encoding, Floats
from finback.quant.integer import Blocks
from finback.quant.quantize import search

_DAMPING = 0.01  # added to the Hessian's diagonal, relative to its mean
_COLUMNS = 64  # how many columns are rounded between two batched updates
_TILE = 512


@dataclass(frozen=True)
class Statistics:
    """The factorised Hessian of a layer's inputs, which gives the cost of each weight error."""

    importance: Floats  # each column's mean square input, relative to the average
    order: NDArray[np.intp]  # the columns, least important first
    feedback: Floats  # in that order, L of H = L D L^T; only what is below the diagonal counts

    @classmethod
    def of(cls, inputs: Floats, shrinkage: float = 0) -> Self:
        """Computes the statistics of `inputs`, which has one row for each token.

        With few tokens, much of the correlation between columns is noise. `shrinkage` pulls the
        Hessian towards its diagonal, as if that many uncorrelated tokens per column had been added.
        """
        hessian = inputs.T @ inputs
        hessian /= hessian.diagonal().mean() or 1
        importance = hessian.diagonal() + np.float32(_DAMPING)
        hessian *= len(inputs) / (len(inputs) + shrinkage * len(hessian))
        hessian.flat[:: len(hessian) + 1] = importance
        order = np.argsort(importance, kind="stable")
        factor = _cholesky(hessian[np.ix_(order, order)])
        factor /= factor.diagonal().copy()
        return cls(importance, order, factor)


def gptq(weights: Floats, encoding: Encoding, statistics: Statistics) -> Blocks:
    # Scales are fixed first (static groups), so columns can be rounded in order of importance while
    # blocks stay contiguous.
    grid = search(weights, encoding, statistics.importance)
    scales, zeros = grid.scales.T.copy(), grid.zeros.T.astype(np.float32, order="C")
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    order, feedback, top = statistics.order, statistics.feedback, 2**encoding.bits - 1

    errors = np.ascontiguousarray(weights.T[order])  # a column's weights, until it is rounded
    codes = grid.codes.reshape(len(weights), -1).T.copy()
    for stop in range(len(order), 0, -_COLUMNS):
        start = max(0, stop - _COLUMNS)
        targets = errors[start:stop] + feedback[stop:, start:stop].T @ errors[stop:]
        for k in reversed(range(start, stop)):
            target = targets[k - start] + feedback[k + 1 : stop, k].copy() @ errors[k + 1 : stop]
            block = order[k] // encoding.block
            code = np.clip(np.rint(target * inverses[block]) + zeros[block], 0, top)
            codes[order[k]] = code
            errors[k] -= (code - zeros[block]) * scales[block]
    return replace(grid, codes=np.ascontiguousarray(codes.T).reshape(grid.codes.shape))


def _cholesky(matrix: Floats) -> Floats:
    """Computes the Cholesky factor of a matrix in place, in fp32.

    NumPy's own routine would make three copies in fp64.
    """
    for start in range(0, len(matrix), _TILE):
        tile, size = slice(start, start + _TILE), min(_TILE, len(matrix) - start)
        panel = matrix[start:, tile] - matrix[start:, :start] @ matrix[tile, :start].T
        corner = np.linalg.cholesky(panel[:size].astype(np.float64))
        matrix[tile, tile] = corner
        matrix[start + size :, tile] = panel[size:] @ np.linalg.inv(corner).T.astype(np.float32)
    return matrix
