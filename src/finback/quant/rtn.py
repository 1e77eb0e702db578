"""Round-to-nearest (RTN) quantisation, bit for bit the same as ONNX Runtime's."""

import numpy as np
from numpy.typing import DTypeLike

from finback.quant.encoding import Encoding, Floats, pad
from finback.quant.integer import Blocks


def rtn(weights: Floats, encoding: Encoding, float_type: DTypeLike = np.float32) -> Blocks:
    """Quantises by RTN. Weights and scales are first rounded to the ONNX graph's `float_type`."""

    def held(values: Floats) -> Floats:
        return values.astype(float_type, copy=False).astype(np.float32, copy=False)

    rows, columns = weights.shape
    blocks = held(pad(weights, 1, encoding.block)).reshape(rows, -1, encoding.block)
    low, high = np.minimum(blocks.min(2), 0), np.maximum(blocks.max(2), 0)
    top, middle = np.float32(2**encoding.bits - 1), np.float32(2 ** (encoding.bits - 1))
    with np.errstate(all="ignore"):
        if encoding.symmetric:
            scales, zeros = np.where(high > -low, high, low) / -middle, np.full_like(low, middle)
        else:
            scales = (high - low) / top
            zeros = _nearest(np.where(scales != 0, -low / scales, 0), top)
        scales = held(scales)
        codes = _nearest(
            blocks * np.where(scales != 0, 1 / scales, 0)[..., None] + zeros[..., None], top
        )
        return Blocks(encoding, codes.astype(np.uint8), scales, zeros.astype(np.uint8), columns)


def _nearest(values: Floats, top: np.float32) -> Floats:
    """Clips to [0, top] and rounds halves up, as C's roundf does.

    Adding just under a half keeps the fp32 sum itself from rounding up.
    """
    return np.asarray(np.floor(np.clip(values, 0, top) + np.float32(0.5 - 2**-25)))
