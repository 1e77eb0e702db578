"""Activation-aware quantisation with an importance matrix (imatrix).

A few input channels are far larger than the rest, so errors in their columns cost the most. Scaling
those columns up and the inputs down moves the error elsewhere, as in AWQ. A Hadamard rotation then
spreads the scaled columns over their block, so that no outlier sets its scale alone.
"""

from typing import NamedTuple, Self

import numpy as np

from finback import machine
from finback.quant.encoding import Floats, pad
from finback.quant.integer import Blocks

ROTATED_BLOCK = 32  # columns that are rotated together
_DAMPING = 0.01  # relative to the median; a channel idle in the sample may matter elsewhere
_POWER = 0.25  # the exponent of the variance that minimises expected error after rotation


class Moments(NamedTuple):
    """The mean and variance of each input channel of a linear layer."""

    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, inputs: Floats) -> Self:
        # The first token is an attention sink, whose huge activations would skew the mean.
        mean = inputs[1:].mean(0)
        return cls(mean, np.square(inputs - mean).mean(0))

    @property
    def importance(self) -> Floats:
        """Each channel's mean square, relative to that of the median channel."""
        return _relative(self.variance + np.square(self.mean))

    @property
    def scales(self) -> Floats:
        """The AWQ-style scale of each column, for weights that are not rotated.

        Without a rotation, half of the usual exponent works best.
        """
        return np.asarray(self.importance ** np.float32(_POWER / 2))


class Rotation:
    """A column scaling and Hadamard rotation such that `weights(W) @ inputs(x)` equals `W @ x`."""

    def __init__(self, moments: Moments) -> None:
        scales = _relative(moments.variance) ** np.float32(_POWER)
        norm = np.float32(ROTATED_BLOCK**-0.5)
        self._scales = pad(scales * norm, ROTATED_BLOCK)
        self.factors = pad(norm / scales, ROTATED_BLOCK)  # what the runner multiplies its inputs by
        self.mean = self.inputs(moments.mean[None])[0]

    def weights(self, rows: Floats) -> Floats:
        return _rotated(rows, self._scales)

    def inputs(self, rows: Floats) -> Floats:
        return _rotated(rows, self.factors)

    def mean_error(self, exact: Floats, rounded: Blocks) -> Floats:
        """Returns the mean output of each exact row minus that of its quantised row.

        Adding the result to the layer's bias cancels the mean rounding error.
        """
        mean = pad(self.mean, rounded.encoding.block).reshape(rounded.codes.shape[1:])
        sums = np.einsum("rbc,bc->rb", rounded.codes, mean) - rounded.zeros * mean.sum(1)
        return np.asarray(np.einsum("rc,c->r", exact, self.mean) - (sums * rounded.scales).sum(1))


def _relative(values: Floats) -> Floats:
    usual = max(np.median(values), values.mean() * 1e-4) or 1
    return np.asarray(values / usual + _DAMPING, np.float32)


def _rotated(rows: Floats, factors: Floats) -> Floats:
    """Pads rows to whole blocks, multiplies by `factors` and Hadamard-transforms each block."""
    from finback import _core

    out = np.array(pad(rows, 1, ROTATED_BLOCK), np.float32, order="C")
    _core.hadamard(machine.instruction_set(), out, factors)
    return out
