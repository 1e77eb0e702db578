"""FP8 and MXFP4 weights in safetensors, where a matrix and its scales are separate tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from finback.errors import InputError
from finback.formats.base import Weight
from finback.formats.tensor_file import StoredTensor
from finback.quant.encoding import Encoding, Floats
from finback.quant.small_floats import E8M0, FP8_ROWS, MXFP4, Fp8, SmallFloat, SmallFloats

_SUFFIXES = ("_scale_inv", "_scale")  # codes are multiplied by either, despite "inv"


@dataclass(frozen=True)
class ScaledWeight:
    codes: StoredTensor
    scales: StoredTensor
    encoding: SmallFloat

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.encoding.bits

    def rows(self, start: int, stop: int) -> SmallFloats:
        codes = self.codes.bytes(start, stop).reshape(stop - start, -1)
        unpacked = self.encoding.unpack(codes)
        return SmallFloats(self.encoding, unpacked, self._scales(start, stop))

    def columns(self, start: int, count: int) -> "ScaledWeight":
        """Selects a range of columns, which must start at a block boundary."""
        packed, block = 8 // self.encoding.bits, self.encoding.block
        scales = self.scales.columns(start // block, -(-count // block)) if block else self.scales
        codes = self.codes.columns(start // packed, count // packed)
        return ScaledWeight(codes, scales, self.encoding)

    def _scales(self, start: int, stop: int) -> Floats:
        if self.encoding == MXFP4:
            return E8M0[self.scales.bytes(start, stop)].reshape(stop - start, -1)
        per_row = self.scales.shape[:1] == self.shape[:1]
        height = self.encoding.block or (1 if per_row else self.shape[0])
        first, end = start // height, -(-stop // height)
        scales = self.scales.rows(first, end).reshape(end - first, -1).astype(np.float32)
        return scales[np.arange(start, stop) // height - first]


def scale_shape(shape: tuple[int, ...], encoding: Encoding) -> tuple[int, ...]:
    rows, columns = shape
    if encoding == FP8_ROWS:
        return (rows,)
    height = 1 if encoding == MXFP4 else encoding.block
    return -(-rows // height), -(-columns // encoding.block)


def join_scales(stored: Mapping[str, StoredTensor], block: int) -> dict[str, Weight]:
    """Replaces each FP8 or MXFP4 matrix and its scales by one weight.

    A tensor's dtype decides its encoding. `block` is the side of FP8's square blocks.
    """
    tensors: dict[str, Weight] = dict(stored)
    for name, codes in stored.items():
        if name.endswith(".weight") and codes.dtype in ("F8_E4M3", "U8"):
            tensors[name] = joined = _join(codes, stored, block)
            del tensors[joined.scales.name]
    return tensors


def _join(codes: StoredTensor, stored: Mapping[str, StoredTensor], block: int) -> ScaledWeight:
    scales = next((stored[codes.name + s] for s in _SUFFIXES if codes.name + s in stored), None)
    if scales is None or len(codes.shape) != 2:
        raise InputError(
            f"{codes.path}: {codes.name} is stored as {codes.dtype}, so it must be a matrix with "
            f"a {codes.name}_scale or _scale_inv in some shard. Fetch the model again."
        )
    rows, columns = codes.shape
    encoding: SmallFloat
    if codes.dtype == "U8":
        encoding, dtypes = MXFP4, ["U8", "F8_E8M0"]
        expected = scale_shape((rows, 2 * columns), MXFP4)
    else:
        encoding, dtypes = Fp8(block), ["F32", "BF16", "F16"]
        expected = scale_shape(codes.shape, encoding)
        by_row = encoding == FP8_ROWS or scales.name.endswith("_scale")
        if by_row and scales.shape in ((rows,), (rows, 1), (1,), ()):
            encoding, expected = FP8_ROWS, scales.shape
    if scales.shape != expected or scales.dtype not in dtypes:
        raise InputError(
            f"{scales.path}: {scales.name} is {scales.dtype} of the shape {list(scales.shape)}, "
            f"but {encoding.precision} calls for {dtypes[0]} of {list(expected)}. The checkpoint "
            "is damaged, or of a scheme that is not supported."
        )
    return ScaledWeight(codes, scales, encoding)
