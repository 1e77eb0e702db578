"""FP8 and MXFP4: weights as tiny floats, times a scale for each block."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from finback.quant.encoding import Encoding


def _values(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """By code, for a signed float with subnormals and no infinity."""
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    exponent, mantissa = np.divmod(np.arange(2**exponent_bits * steps), steps)
    magnitudes = np.ldexp((exponent > 0) + mantissa / steps, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1, E4M3 = _values(2, 1), _values(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


@dataclass(frozen=True)
class Minifloats:
    """Some rows. Each has its own row of scales here, even where a square block shares them."""

    encoding: "Encoding"
    codes: NDArray[np.uint8]  # [row, column], one to a byte
    scales: NDArray[np.float32]  # [row, block]

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def exponents(self) -> NDArray[np.uint8]:
        """MXFP4's scales, as it stores them."""
        return (self.scales.view(np.uint32) >> 23).astype(np.uint8)

    @property
    def finite(self) -> bool:
        has_nan = self.encoding.bits == 8 and ((self.codes & 0x7F) == 0x7F).any()
        return bool(np.isfinite(self.scales).all()) and not has_nan

    def decode(self) -> NDArray[np.float32]:
        columns = self.codes.shape[1]
        values = (E4M3 if self.encoding.bits == 8 else E2M1).take(self.codes)
        values *= self.scales.repeat(self.encoding.block or columns, 1)[:, :columns]
        return values

    def as_fnuz(self) -> Self:
        """For MI300, whose e4m3fnuz reads the same bits as half as much, and -0 as NaN."""
        return replace(self, codes=self.codes * (self.codes != 0x80), scales=self.scales * 2)


def to_minifloats(weights: NDArray[np.float32], encoding: "Encoding") -> Minifloats:
    """Rounded as DeepSeek and Quark do. For square blocks, the rows must begin one."""
    import ml_dtypes

    rows, columns = weights.shape
    width = encoding.block or columns
    peaks = np.maximum.reduceat(np.abs(weights), np.arange(0, columns, width), axis=1)
    if encoding.bits == 4:
        # A peak of 1.75 times a power of two, or more, rounds up to the next.
        scales = E8M0[np.clip((peaks.view(np.int32) + (1 << 21) >> 23) - 2, 0, 255)]
        kind, most = ml_dtypes.float4_e2m1fn, 6
    else:
        height = encoding.block or 1
        peaks = np.maximum.reduceat(peaks, np.arange(0, rows, height)).repeat(height, 0)[:rows]
        scales = np.maximum(peaks, np.float32(1e-12)) / np.float32(448)
        kind, most = ml_dtypes.float8_e4m3fn, 448
    scaled = np.clip(weights / scales.repeat(width, 1)[:, :columns], -most, most)
    return Minifloats(encoding, scaled.astype(kind).view(np.uint8), scales)
