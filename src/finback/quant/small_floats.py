"""FP8 and MXFP4: weights as small floats, times a scale for each block."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Bytes, Encoding, Floats, Quantize, Quantized


def _values(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """By code, for a signed float with subnormals and no infinity."""
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    exponent, mantissa = np.divmod(np.arange(2**exponent_bits * steps), steps)
    magnitudes = np.ldexp((exponent > 0) + mantissa / steps, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1, E4M3 = _values(2, 1), _values(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


class SmallFloat(Encoding):
    """Rounded as DeepSeek and Quark do."""

    values: ClassVar[Floats]  # by code
    numpy_name: ClassVar[str]

    def encode(self, weights: Floats, quantize: Quantize | None = None) -> "SmallFloats":
        """The rows must begin a block."""
        import ml_dtypes

        columns, most = weights.shape[1], np.nanmax(self.values)
        width = self.block or columns
        scales = self._scales(np.maximum.reduceat(abs(weights), range(0, columns, width), axis=1))
        scaled = np.clip(weights / scales.repeat(width, 1)[:, :columns], -most, most)
        codes = scaled.astype(getattr(ml_dtypes, self.numpy_name)).view(np.uint8)
        return SmallFloats(self, codes, scales)

    @abstractmethod
    def _scales(self, peaks: Floats) -> Floats:
        """From the largest magnitude in each row's part of each block."""


@dataclass(frozen=True)
class Fp8(SmallFloat):
    """e4m3, with an fp32 scale for each square block, or with a block of 0 for each row."""

    block: int

    precision, bits, scale_bits = "fp8", 8, 32
    values, numpy_name = E4M3, "float8_e4m3fn"

    @property
    def block_rows(self) -> int:
        return self.block or 1

    def size(self, shape: tuple[int, ...]) -> int:
        blocks = math.prod(-(-side // self.block) for side in shape) if self.block else shape[0]
        return math.prod(shape) + 4 * blocks

    def _scales(self, peaks: Floats) -> Floats:
        rows, height = len(peaks), self.block_rows
        peaks = np.maximum.reduceat(peaks, range(0, rows, height)).repeat(height, 0)[:rows]
        return np.asarray(np.maximum(peaks, np.float32(1e-12)) / np.float32(448), np.float32)


@dataclass(frozen=True)
class Mxfp4(SmallFloat):
    """e2m1, with a power of two for each 32 columns."""

    precision, bits, block, scale_bits = "mxfp4", 4, 32, 8
    values, numpy_name = E2M1, "float4_e2m1fn"

    def _scales(self, peaks: Floats) -> Floats:
        # A peak of 1.75 times a power of two, or more, rounds up to the next.
        return np.asarray(E8M0[np.clip((peaks.view(np.int32) + (1 << 21) >> 23) - 2, 0, 255)])


FP8, FP8_ROWS, MXFP4 = Fp8(128), Fp8(0), Mxfp4()


@dataclass(frozen=True)
class SmallFloats(Quantized):
    """Each row has its own scales here, even where a square block shares them."""

    encoding: SmallFloat
    codes: Bytes  # [row, column], one to a byte
    scales: Floats  # [row, block]

    @property
    def exponents(self) -> Bytes:
        """MXFP4's scales, as it stores them."""
        return (self.scales.view(np.uint32) >> 23).astype(np.uint8)

    @property
    def finite(self) -> bool:
        has_nan = isinstance(self.encoding, Fp8) and ((self.codes & 0x7F) == 0x7F).any()
        return super().finite and not has_nan

    def decode(self) -> Floats:
        columns, values = self.codes.shape[1], self.encoding.values.take(self.codes)
        values *= self.scales.repeat(self.encoding.block or columns, 1)[:, :columns]
        return values

    def as_fnuz(self) -> Self:
        """For MI300, whose e4m3fnuz reads the same bits as half as much, and -0 as NaN."""
        return replace(self, codes=self.codes * (self.codes != 0x80), scales=self.scales * 2)
