"""Block-wise integer encodings of 3 to 8 bits, in which weight = (code - zero) * scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import USUAL_BLOCK, Bytes, Encoding, Floats, Quantize, Quantized, Rows


@dataclass(frozen=True)
class Integer(Encoding):
    bits: int
    block: int = USUAL_BLOCK
    symmetric: bool = True

    @property
    def precision(self) -> str:  # type: ignore[override]
        return f"int{self.bits}"

    @property
    def scale_bits(self) -> int:
        return 16 if self.symmetric else 32

    def encode(self, weights: Floats, quantize: Quantize) -> Rows:
        return quantize(weights, self)


INT8, INT4 = Integer(8), Integer(4)


@dataclass(frozen=True)
class Blocks(Quantized):
    encoding: Encoding
    codes: Bytes  # [row, block, column], one to a byte; the last block is padded
    scales: Floats  # [row, block]
    zeros: NDArray[Any]  # [row, block]; the middle code throughout if symmetric
    columns: int

    def decode(self) -> Floats:
        if self.encoding.table is None:
            steps = self.codes.astype(np.float32) - self.zeros[..., None]
        else:
            steps = self.encoding.table[self.codes].astype(np.float32)
        values: Floats = steps * self.scales[..., None]
        return values.reshape(len(self), -1)[:, : self.columns].astype(np.float32, copy=False)
