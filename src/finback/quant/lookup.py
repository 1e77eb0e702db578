"""A non-uniform 4-bit encoding, like NF4, whose levels are densest near zero."""

from dataclasses import dataclass

import numpy as np

from finback.quant.encoding import USUAL_BLOCK, Encoding, Floats, Quantize, Rows

BEND = 0.04  # native/kernels/kernels.h has the curve
_STEPS = np.arange(-8, 8)


@dataclass(frozen=True)
class Lookup(Encoding):
    precision, bits, block, scale_bits = "lookup4_narrow", 4, USUAL_BLOCK, 16
    table = np.rint(4 * _STEPS * (1 - 8 * BEND) / (1 - BEND * abs(_STEPS))).astype(np.int8)

    def encode(self, weights: Floats, quantize: Quantize) -> Rows:
        return quantize(weights, self)


LOOKUP = Lookup()
