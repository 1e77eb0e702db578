"""Quantising by what a layer's inputs are like: the importance matrix, or imatrix.

A few input channels are far larger than the rest, so errors in their columns cost most. Scaling
those columns up, and the inputs down, moves the error elsewhere, as AWQ does. A Hadamard matrix
then spreads the scaled columns over their block, so that none of them sets its step size alone.
"""

from typing import NamedTuple, Self

import numpy as np

from finback import machine
from finback.quant.encoding import Floats, pad
from finback.quant.integer import Blocks

ROTATED_BLOCK = 32  # columns that are rotated together
_DAMPING = 0.01  # of the median: a channel that was idle in the sample may not always be
_POWER = 0.25  # of a channel's variance; with a rotation, this gives the least expected error


class Moments(NamedTuple):
    """Of each input channel."""

    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, inputs: Floats) -> Self:
        # The first token is an attention sink, whose huge activations would sway the mean.
        mean = inputs[1:].mean(0)
        return cls(mean, np.square(inputs - mean).mean(0))

    @property
    def importance(self) -> Floats:
        """The mean square, relative to the median channel's."""
        return _relative(self.variance + np.square(self.mean))

    @property
    def scales(self) -> Floats:
        """For columns that are not rotated, where half the power does best."""
        return np.asarray(self.importance ** np.float32(_POWER / 2))


class Rotation:
    """For weights W and inputs x, `weights(W) @ inputs(x)` equals `W @ x`."""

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
        """What rounding these rotated rows takes off their mean output. A bias can give it back."""
        mean = pad(self.mean, rounded.encoding.block).reshape(rounded.codes.shape[1:])
        sums = np.einsum("rbc,bc->rb", rounded.codes, mean) - rounded.zeros * mean.sum(1)
        return np.asarray(np.einsum("rc,c->r", exact, self.mean) - (sums * rounded.scales).sum(1))


def _relative(values: Floats) -> Floats:
    usual = max(np.median(values), values.mean() * 1e-4) or 1
    return np.asarray(values / usual + _DAMPING, np.float32)


def _rotated(rows: Floats, factors: Floats) -> Floats:
    """Padded to whole blocks."""
    from finback import _core

    out = np.array(pad(rows, 1, ROTATED_BLOCK), np.float32, order="C")
    _core.hadamard(machine.instruction_set(), out, factors)
    return out
