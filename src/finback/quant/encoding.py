"""The ways in which a weight can be stored."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from finback.params import Precision

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

FLOAT_TYPES: dict[Precision, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class Encoding:
    precision: Precision
    block: int = 32  # of integers, how many columns share a scale
    symmetric: bool = True  # and whether they do without a zero point

    @property
    def quantized(self) -> bool:
        return self.precision not in FLOAT_TYPES

    @property
    def bits(self) -> int:
        return int(self.precision.lstrip("intbfp"))

    def size(self, shape: tuple[int, ...]) -> int:
        """Bytes for a tensor of this shape, with 16-bit scales and zero points."""
        extra = (16 if self.symmetric else 32) / self.block if self.quantized else 0
        return math.ceil(math.prod(shape) * (self.bits + extra) / 8)

    def __str__(self) -> str:
        block = f"-b{self.block}" if self.block != Encoding.block else ""
        return f"{self.precision}{block}{'' if self.symmetric else '-asym'}"


FP32, FP16, BF16 = Encoding("fp32"), Encoding("fp16"), Encoding("bf16")
INT8, INT4 = Encoding("int8"), Encoding("int4")


@dataclass(frozen=True)
class Blocks:
    """Quantised rows, as ONNX's MatMulNBits defines them: weight = (code - zero) * scale."""

    encoding: Encoding
    codes: Bytes  # [row, block, column], one to a byte; the last block is padded
    scales: Floats  # [row, block]
    zeros: Bytes  # [row, block]; the middle code throughout if symmetric
    columns: int

    def __len__(self) -> int:
        return len(self.codes)

    def decode(self) -> Floats:
        values = (self.codes.astype(np.float32) - self.zeros[..., None]) * self.scales[..., None]
        return values.reshape(len(self), -1)[:, : self.columns].astype(np.float32, copy=False)


Rows: TypeAlias = NDArray[Any] | Blocks


def to_floats(rows: Rows) -> Floats:
    return rows.decode() if isinstance(rows, Blocks) else rows.astype(np.float32, copy=False)


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """Two 4-bit codes to a byte along the last axis, the first in the low nibble."""
    return (
        codes
        if bits == 8
        else (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8, copy=False)
    )


def unpack_codes(data: Bytes, bits: int) -> Bytes:
    if bits == 8:
        return np.ascontiguousarray(data)
    wide = data.astype("<u2")
    return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)


def pad(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """Appends zeros until each leading axis is a multiple of its number."""
    widths = [(0, -size % n) for size, n in zip(array.shape, multiples, strict=False)]
    if not any(after for _, after in widths):
        return array
    return np.pad(array, widths + [(0, 0)] * (array.ndim - len(widths)))
