"""The ways in which a weight can be stored."""

import math
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from finback.params import Precision
from finback.quant.minifloat import Minifloats

Kind: TypeAlias = Precision | Literal["fp8", "mxfp4"]
Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

FLOAT_TYPES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Encoding:
    precision: Kind
    block: int = 32  # how many columns share a scale; in FP8 as many rows, or with 0 one whole row
    symmetric: bool = True  # and whether they do without a zero point

    @property
    def quantized(self) -> bool:
        return self.precision not in FLOAT_TYPES

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of an encoding that is not quantised."""
        if self.precision == "bf16":
            # It teaches NumPy the name. That takes most of a second, which a packed copy is spared.
            import_module("ml_dtypes")
        return np.dtype(FLOAT_TYPES[cast(Precision, self.precision)])

    @property
    def minifloat(self) -> bool:
        return self.precision in ("fp8", "mxfp4")

    @property
    def bits(self) -> int:
        return int(self.precision.lstrip("intbfpmx"))

    def size(self, shape: tuple[int, ...]) -> int:
        """Bytes for a tensor of this shape, with its scales and zero points."""
        if self.precision == "fp8":
            blocks = math.prod(-(-side // self.block) for side in shape) if self.block else shape[0]
            return math.prod(shape) + 4 * blocks
        extra = 8 if self.minifloat else 16 if self.symmetric else 32
        return math.ceil(math.prod(shape) * (self.bits + self.quantized * extra / self.block) / 8)

    def __str__(self) -> str:
        block = f"-b{self.block}" if self.block != Encoding.block else ""
        return f"{self.precision}{block}{'' if self.symmetric else '-asym'}"


FP32, FP16, BF16 = Encoding("fp32"), Encoding("fp16"), Encoding("bf16")
INT8, INT4 = Encoding("int8"), Encoding("int4")
FP8, FP8_ROWS, MXFP4 = Encoding("fp8", 128), Encoding("fp8", 0), Encoding("mxfp4")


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


Rows: TypeAlias = NDArray[Any] | Blocks | Minifloats


def to_floats(rows: Rows) -> Floats:
    return rows.astype(np.float32, copy=False) if isinstance(rows, np.ndarray) else rows.decode()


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
