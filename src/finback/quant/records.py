"""Describes GGUF-style encodings, in which each block of a row is one fixed-size record of bytes.

A record's layout is declared once, bit by bit. Both the decoder here and the native runner's
packing follow that declaration.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Bytes, Encoding, Floats, Quantize, Quantized, Rows
from finback.quant.integer import INT8, Blocks, Integer
from finback.quant.small_floats import E8M0, MXFP4, SmallFloats


class Part(NamedTuple):
    first: NDArray[np.intp]  # each value's first bit in the record; a part spans at most 2 bytes
    width: int


@dataclass(frozen=True)
class Field:
    """The bit layout of one array of values, such as the codes, in a GGUF block's record.

    Each value is the concatenation of its bits from `parts`, lowest bits first.
    """

    parts: tuple[Part, ...]
    flip: int = 0  # a mask of the bits to invert afterwards

    @property
    def bits(self) -> NDArray[np.intp]:
        """The position in the record of each bit of each value, as [value, bit]."""
        return np.hstack([first[:, None] + np.arange(width) for first, width in self.parts])

    def __len__(self) -> int:
        return len(self.parts[0].first)

    def read(self, records: Bytes) -> NDArray[Any]:
        dtype = np.dtype(np.uint8 if sum(part.width for part in self.parts) <= 8 else np.uint16)
        values, place = np.full((*records.shape[:-1], len(self)), self.flip, dtype), 0
        for first, width in self.parts:
            own: NDArray[Any] = records.take(first // 8, -1)
            if (first % 8 + width > 8).any():
                own = own | records.take(first // 8 + 1, -1, mode="clip").astype(np.uint16) << 8
            own = own >> (first % 8).astype(np.uint8) & (1 << width) - 1
            values ^= own.astype(dtype, copy=False) << place
            place += width
        return values


def at(first: Any, width: int, *higher: Part, flip: int = 0) -> Field:
    return Field((Part(np.atleast_1d(first), width), *higher), flip)


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordType(Encoding):
    """A quantised GGUF tensor type, described by the bit layout of its blocks.

    A weight is gain * factor * step * value + minimum factor * minimum step. Steps are the signed
    8-bit scales of a block's groups, and are 1 if absent. A code's value is its entry in `table` if
    there is one, the code itself if the type has a minimum, and otherwise the code minus the middle
    code.
    """

    precision: str
    record: int  # bytes
    tiles: str  # the name of the native runner's layout for this type
    codes: Field
    factor: Field  # an fp16 scale, or MXFP4's 8-bit exponent
    steps: Field | None = None
    minimum_factor: Field | None = None
    minimum_steps: Field | None = None
    table: NDArray[np.int8] | None = None
    gain: float = 1.0
    bits: int = field(init=False)
    block: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", len(self.codes))
        object.__setattr__(self, "bits", self.codes.bits.shape[1])

    @property
    def scale_bits(self) -> int:
        """The number of bits that one block's scales take in the native runner's layout.

        Each step takes a byte there. In Q2_K, a step and its minimum step share one byte.
        """
        steps = (self.steps, self.minimum_steps if self.bits > 2 else None)
        factors = (self.factor, self.minimum_factor)
        return sum(8 * len(f) for f in steps if f) + sum(f.bits.size for f in factors if f)

    @property
    def plain(self) -> Encoding | None:
        """An encoding that every runner supports and that holds this type exactly, if any."""
        return {"int4": Integer(4), "int5": INT8, "int8": INT8, "mxfp4": MXFP4}.get(self.tiles)

    def encode(self, weights: Floats, quantize: Quantize) -> Rows:
        raise NotImplementedError(f"{self} is only read")

    def __str__(self) -> str:
        return self.precision


class Records(Quantized):
    encoding: RecordType

    def __init__(self, encoding: RecordType, records: Bytes) -> None:
        """Wraps `records`, an array of the shape [row, block, byte]."""
        self.encoding, self.codes = encoding, records

    @property
    def finite(self) -> bool:
        """Whether all weights are finite, judged by the exponent bits of the blocks' factors."""
        for factor in filter(None, (self.encoding.factor, self.encoding.minimum_factor)):
            ((first, width),) = factor.parts
            ones = 0x7C if width == 16 else 0xFF
            if (self.codes[..., (first[0] + width) // 8 - 1] & ones).max() == ones:
                return False
        return True

    def decode(self) -> Floats:
        kind = self.encoding
        scales, codes = self._scaled(kind.factor, kind.steps), kind.codes.read(self.codes)
        if kind.table is not None:
            values = kind.table[codes].astype(np.float32)
        else:
            values = codes - np.float32(0 if kind.minimum_factor else 2 ** (kind.bits - 1))
        values = values.reshape(*scales.shape, -1)
        values *= scales[..., None] * np.float32(kind.gain)
        if kind.minimum_factor:
            values += self._scaled(kind.minimum_factor, kind.minimum_steps)[..., None]
        rows: Floats = values.reshape(len(self), -1)
        return rows

    def exactly(self, encoding: Encoding) -> Rows | None:
        kind = self.encoding
        if encoding != kind.plain:
            return super().exactly(encoding)
        codes, scales = kind.codes.read(self.codes), self._factors(kind.factor)[..., 0]
        if encoding == MXFP4:
            return SmallFloats(MXFP4, codes.reshape(len(self), -1), scales)
        middle = 2 ** (encoding.bits - 1)
        codes += middle - 2 ** (kind.bits - 1)
        return Blocks(
            encoding, codes, scales, np.full(scales.shape, middle, np.uint8), codes[0].size
        )

    def _factors(self, factor: Field) -> Floats:
        stored = factor.read(self.codes)
        return E8M0[stored] if stored.itemsize == 1 else stored.view(np.float16).astype(np.float32)

    def _scaled(self, factor: Field, steps: Field | None) -> Floats:
        factors = self._factors(factor)
        return factors * steps.read(self.codes).view(np.int8) if steps else factors
