"""Safetensors whose matrices are integers in 32-bit words: AWQ, GPTQ and compressed-tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from finback.errors import InputError
from finback.formats.base import Shapes, Weight
from finback.formats.tensor_file import StoredTensor
from finback.quant.encoding import FP32, Bytes, Encoding, Rows
from finback.quant.integer import Blocks, Integer

Packing = Literal["awq", "gptq", "gptq_v2", "compressed"]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's outputs is
_SUFFIXES = {  # of the codes, the scales, the zero points, and each column's group
    False: ("qweight", "scales", "qzeros", "g_idx"),
    True: ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
}


@dataclass(frozen=True)
class Layout:
    packing: Packing
    bits: int
    group: int  # columns that share a scale; 0 for a whole row
    symmetric: bool
    reordered: bool  # a group's columns are scattered, which no kernel's blocks can be

    @property
    def encoding(self) -> Integer:
        return Integer(
            self.bits, self.group if self.group in (16, 32, 64, 128, 256) else 32, self.symmetric
        )


@dataclass(frozen=True)
class PackedWeight:
    layout: Layout
    shape: tuple[int, ...]
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: StoredTensor | None

    @property
    def encoding(self) -> Encoding:
        return FP32 if self.layout.reordered else self.layout.encoding

    def rows(self, start: int, stop: int) -> Rows:
        first, end, columns = start // 8 * 8, min(stop + -stop % 8, self.shape[0]), self.shape[1]
        own = slice(start - first, stop - first)
        codes, scales, zeros = self._read(first, end)
        codes, scales, zeros = codes[own], scales[own], zeros[own]
        usual = np.arange(columns) // (self.layout.group or columns)
        groups = self.groups.bytes(0, columns).view("<i4") if self.groups else usual
        if self.layout.reordered and groups.min() >= 0 and groups.max() < scales.shape[1]:
            return (codes[:, :columns] - zeros[:, groups].astype(np.float32)) * scales[:, groups]
        encoding = self.layout.encoding
        off_centre = encoding.symmetric and (zeros != 2 ** (encoding.bits - 1)).any()
        if off_centre or not np.array_equal(groups, usual):
            raise InputError(
                f"{self.codes.path}: {self.codes.name} has other zero points or groups than its "
                "quantization_config says. Fetch the model again."
            )
        blocks = usual[:: encoding.block]
        padded = zeros[:, blocks].repeat(encoding.block, 1)
        padded[:, :columns] = codes[:, :columns]
        padded = padded.reshape(len(codes), -1, encoding.block)
        return Blocks(encoding, padded, scales[:, blocks], zeros[:, blocks], columns)

    def _read(self, start: int, stop: int) -> tuple[Bytes, NDArray[np.float32], Bytes]:
        """Codes, scales and zero points by row, of rows that begin a word."""
        packing, each = self.layout.packing, 32 // self.layout.bits
        words, count = (start // each, -(-stop // each)), stop - start
        if packing == "compressed":
            codes, scales = (
                self._unpacked(_words(self.codes, start, stop)),
                self.scales.rows(start, stop),
            )
            zeros = self._unpacked(_words(self.zeros, *words).T) if self.zeros else None
        else:
            scales = self.scales.columns(start, count).rows(0, self.scales.shape[0]).T
            zeros = self._unpacked(_word_columns(self.zeros, *words)) if self.zeros else None
            if packing == "awq":
                codes = self._unpacked(_word_columns(self.codes, *words)).T
            else:
                codes = self._unpacked(_word_columns(self.codes, start, stop).T)
        if zeros is None:
            return (
                codes,
                scales.astype(np.float32),
                np.full(scales.shape, 2 ** (self.layout.bits - 1), np.uint8),
            )
        if packing == "gptq":  # which stores one less
            zeros = zeros + 1 & 2**self.layout.bits - 1
        return codes, scales.astype(np.float32), zeros.T[:count]

    def _unpacked(self, words: NDArray[Any]) -> Bytes:
        """Along each row."""
        codes = Integer(self.layout.bits).unpack(np.ascontiguousarray(words).view(np.uint8))
        if self.layout.packing != "awq":
            return codes
        return codes.reshape(len(codes), -1, 8)[..., _AWQ_ORDER].reshape(len(codes), -1)


def _words(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    return tensor.bytes(start, stop).view("<u4").reshape(stop - start, -1)


def _word_columns(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    return _words(tensor.columns(start, stop - start), 0, tensor.shape[0])


def with_packed(
    stored: Mapping[str, StoredTensor], wanted: Shapes, layout: Layout
) -> dict[str, Weight]:
    """Each matrix's tensors become one weight."""
    tensors: dict[str, Weight] = dict(stored)
    for name, shape in wanted.items():
        module = name.removesuffix("weight")
        names = [module + suffix for suffix in _SUFFIXES[layout.packing == "compressed"]]
        codes, scales, zeros, groups = map(stored.get, names)
        if codes is None or len(shape) != 2:
            continue
        for own, expected in zip(names, _shapes(layout, *shape), strict=True):
            needed = own in names[: 2 if layout.symmetric else 3]
            kinds = ("F16", "BF16", "F32") if own == names[1] else ("I32",)
            if (found := stored.get(own)) is None and not needed:
                continue
            if found is None or found.shape != expected or found.dtype not in kinds:
                raise InputError(
                    f"{codes.path}: {own} must be {kinds[0]} of the shape {list(expected)}, by the "
                    "config. Check that the config and the weights belong together."
                )
        assert scales
        for part in (
            *names,
            module + "weight_shape",
            *([module + "bias"] * (module + "bias" not in wanted)),
        ):
            tensors.pop(part, None)  # old GPTQ writers gave every matrix a bias of zeros
        tensors[name] = PackedWeight(layout, shape, codes, scales, zeros, groups)
    return tensors


def _shapes(layout: Layout, rows: int, columns: int) -> list[tuple[int, ...]]:
    each, groups = 32 // layout.bits, -(-columns // (layout.group or columns))
    across, down = -(-columns // each), -(-rows // each)
    if layout.packing == "compressed":
        return [(rows, across), (rows, groups), (down, groups), (columns,)]
    codes = (columns, down) if layout.packing == "awq" else (across, rows)
    return [codes, (groups, rows), (groups, down), (columns,)]
