"""Recovering rope's frequencies from its tables."""

import math
from typing import Any

import numpy as np

from finback.formats.base import slabs
from finback.formats.onnx.graph_file import Tensor
from finback.formats.onnx.walker import require
from finback.formats.onnx.weights import float_encoding

_STEPS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}  # between numbers near 1


def fit_rope(cos: Tensor, sin: Tensor) -> dict[str, Any]:
    """The rope_parameters that give these tables, every entry of which is checked."""
    require(float_encoding(cos) == float_encoding(sin), "rope's tables have two types")
    is_table = cos.shape == sin.shape and len(cos.shape) == 2 and cos.shape[0] > 1
    require(is_table, "rope's tables are odd")
    tables = [tensor.flat().reshape(cos.shape) for tensor in (cos, sin)]
    require(all(np.isfinite(table).all() for table in tables), "rope's tables are not finite")
    gain, length = float(tables[0][0, 0]), cos.shape[0]

    # Each position pins the frequencies down enough to count the whole turns of one twice as far.
    frequencies = np.zeros(cos.shape[1])
    for position in [*(1 << i for i in range((length - 1).bit_length())), length - 1]:
        angles = np.arctan2(*(table[position].astype(np.float64) for table in reversed(tables)))
        turns = np.round((frequencies * position - angles) / math.tau)
        frequencies = (angles + turns * math.tau) / position

    rounded, step = frequencies.astype(np.float32), _STEPS[float_encoding(cos).precision]
    for start, stop in slabs(cos.shape):
        angles32 = np.outer(np.arange(start, stop, dtype=np.float32), rounded)
        tolerance = gain * (4 * step + np.abs(angles32) * 2**-21)  # angles are rounded too
        for table, function in zip(tables, (np.cos, np.sin), strict=True):
            error = np.abs(table[start:stop].astype(np.float32) - gain * function(angles32))
            require((error <= tolerance).all(), "rope's tables are not those of fixed frequencies")
    return {"rope_type": "explicit", "frequencies": rounded.tolist(), "attention_factor": gain}
