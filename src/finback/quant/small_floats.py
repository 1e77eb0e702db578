"""The FP8 and MXFP4 encodings, in which a weight is a small float times its block's scale."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Bytes, Encoding, Floats, Quantize, Quantized


def _values(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """Returns the value of each code of a signed float type with subnormals and no infinity."""
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    exponent, mantissa = np.divmod(np.arange(2**exponent_bits * steps), steps)
    magnitudes = np.ldexp((exponent > 0) + mantissa / steps, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1, E4M3 = _values(2, 1), _values(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


class SmallFloat(Encoding):
    """The base class of FP8 and MXFP4. Encoding rounds as DeepSeek's and AMD Quark's code do."""

    values: ClassVar[Floats]  # by code
    numpy_name: ClassVar[str]

    def encode(self, weights: Floats, quantize: Quantize | None = None) -> "SmallFloats":
        """Quantises a range of rows, which must start at a block boundary."""
        import ml_dtypes

        columns, largest = weights.shape[1], np.nanmax(self.values)
        width = self.block or columns
        scales = self._scales(np.maximum.reduceat(abs(weights), range(0, columns, width), axis=1))
        scaled = np.clip(weights / scales.repeat(width, 1)[:, :columns], -largest, largest)
        codes = scaled.astype(getattr(ml_dtypes, self.numpy_name)).view(np.uint8)
        return SmallFloats(self, codes, scales)

    @abstractmethod
    def _scales(self, peaks: Floats) -> Floats:
        """Returns the scales, given the largest magnitude in each row of each block."""


@dataclass(frozen=True)
class Fp8(SmallFloat):
    """FP8 e4m3 with an fp32 scale for each square block, or for each row if `block` is 0."""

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
    """MXFP4: FP4 e2m1 with a power-of-two scale for every 32 columns."""

    precision, bits, block, scale_bits = "mxfp4", 4, 32, 8
    values, numpy_name = E2M1, "float4_e2m1fn"

    def _scales(self, peaks: Floats) -> Floats:
        # A peak of 1.75 times a power of two, or more, rounds up to the next.
        return np.asarray(E8M0[np.clip((peaks.view(np.int32) + (1 << 21) >> 23) - 2, 0, 255)])


FP8, FP8_ROWS, MXFP4 = Fp8(128), Fp8(0), Mxfp4()


@dataclass(frozen=True)
class SmallFloats(Quantized):
    """Rows in FP8 or MXFP4. The scale of a square block is repeated for each of its rows."""

    encoding: SmallFloat
    codes: Bytes  # [row, column], one to a byte
    scales: Floats  # [row, block]

    @property
    def exponents(self) -> Bytes:
        """The scales as the e8m0 bytes that MXFP4 stores."""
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
        """Converts FP8 e4m3 rows to e4m3fnuz, the FP8 type of AMD's MI300.

        In e4m3fnuz the same bits mean half the value, and the code of -0 is NaN.
        """
        return replace(self, codes=self.codes * (self.codes != 0x80), scales=self.scales * 2)
