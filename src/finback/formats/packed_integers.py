"""Integer weights in safetensors: AWQ, GPTQ and compressed-tensors.

One matrix is stored as several tensors: its codes, its scales, perhaps its zero points, and perhaps
the group of each column. The codes are packed into 32-bit words, except in W8A8 checkpoints.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from finback.errors import InputError
from finback.formats.base import CHECK_CONFIG, Weight
from finback.formats.tensor_file import StoredTensor
from finback.quant.encoding import FP32, Bytes, Encoding, Rows
from finback.quant.integer import Blocks, Integer

Packing = Literal["awq", "gptq", "gptq_v2", "compressed", "int8"]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its 8 outputs
# The suffixes of a matrix's codes, scales, zero points and column groups.
_SUFFIXES: dict[str, tuple[str, str, str, str]] = {
    **dict.fromkeys(("awq", "gptq", "gptq_v2"), ("qweight", "scales", "qzeros", "g_idx")),
    "compressed": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "int8": ("weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
}
_Parts = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]  # codes, scales, zero points
_FLOATS = ("F16", "BF16", "F32")


@dataclass(frozen=True)
class Layout:
    packing: Packing
    bits: int
    group: int  # how many columns share a scale; 0 if the whole row does
    symmetric: bool
    reordered: bool  # GPTQ's desc_act: a group's columns are scattered, so no kernel can use it

    @property
    def encoding(self) -> Integer:
        block = self.group if self.group in (16, 32, 64, 128, 256) else 32
        return Integer(self.bits, block, self.symmetric)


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
        wanted = slice(start - first, stop - first)
        codes, scales, zeros = (part[wanted] for part in self._read(first, end))
        in_order = np.arange(columns) // (self.layout.group or columns)
        groups = self.groups.bytes(0, columns).view("<i4") if self.groups else in_order
        if self.layout.reordered and groups.min() >= 0 and groups.max() < scales.shape[1]:
            values = (codes[:, :columns] - zeros[:, groups].astype(np.float32)) * scales[:, groups]
            return np.asarray(values, np.float32)
        encoding = self.layout.encoding
        off_centre = encoding.symmetric and (zeros != 2 ** (encoding.bits - 1)).any()
        if off_centre or not np.array_equal(groups, in_order):
            raise InputError(
                f"{self.codes.path}: {self.codes.name} has other zero points or groups than its "
                "quantization_config says. Fetch the model again."
            )
        blocks = in_order[:: encoding.block]
        padded = zeros[:, blocks].repeat(encoding.block, 1)
        padded[:, :columns] = codes[:, :columns]
        padded = padded.reshape(len(codes), -1, encoding.block)
        return Blocks(encoding, padded, scales[:, blocks], zeros[:, blocks], columns)

    def _read(self, start: int, stop: int) -> tuple[NDArray[Any], ...]:
        """Returns the codes, scales and zero points of the rows from `start` to `stop`.

        `start` must be a multiple of 8.
        """
        read = self._read_int8 if self.layout.packing == "int8" else self._read_words
        codes, scales, zeros = read(start, stop)
        if zeros is None:
            zeros = np.full(scales.shape, 2 ** (self.layout.bits - 1), np.uint8)
        return codes, scales.astype(np.float32), zeros

    def _read_int8(self, start: int, stop: int) -> _Parts:
        def by_row(tensor: StoredTensor) -> Bytes:
            """Reads rows `start` to `stop` of a tensor of codes, scales or zero points, as bytes.

            A per-tensor value is repeated for every row.
            """
            if len(tensor.shape) < 2:
                return np.tile(tensor.bytes(0, 1), (stop - start, 1))
            return tensor.bytes(start, stop).reshape(stop - start, -1)

        # Flipping the top bit adds 128, which makes the signed codes unsigned.
        zeros = by_row(self.zeros) ^ 0x80 if self.zeros else None
        scales = by_row(self.scales).view(self.scales.encoding.dtype)
        return by_row(self.codes) ^ 0x80, scales, zeros

    def _read_words(self, start: int, stop: int) -> _Parts:
        packing, per_word = self.layout.packing, 32 // self.layout.bits
        words, count = (start // per_word, -(-stop // per_word)), stop - start
        if packing == "compressed":
            codes = self._unpack(_words(self.codes, start, stop))
            scales = self.scales.rows(start, stop)
            zeros = self._unpack(_words(self.zeros, *words).T) if self.zeros else None
        else:
            scales = self.scales.columns(start, count).rows(0, self.scales.shape[0]).T
            zeros = self._unpack(_word_columns(self.zeros, *words)) if self.zeros else None
            if packing == "awq":
                codes = self._unpack(_word_columns(self.codes, *words)).T
            else:
                codes = self._unpack(_word_columns(self.codes, start, stop).T)
        if zeros is not None and packing == "gptq":  # version 1 stores each zero point minus one
            zeros = zeros + 1 & 2**self.layout.bits - 1
        return codes, scales, None if zeros is None else zeros.T[:count]

    def _unpack(self, words: NDArray[Any]) -> Bytes:
        """Expands each row of 32-bit words into one code per byte."""
        codes = Integer(self.layout.bits).unpack(np.ascontiguousarray(words).view(np.uint8))
        if self.layout.packing != "awq":
            return codes
        return codes.reshape(len(codes), -1, 8)[..., _AWQ_ORDER].reshape(len(codes), -1)


def _words(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    return tensor.bytes(start, stop).view("<u4").reshape(stop - start, -1)


def _word_columns(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    return _words(tensor.columns(start, stop - start), 0, tensor.shape[0])


def join_packed(stored: Mapping[str, StoredTensor], layout: Layout) -> dict[str, Weight]:
    """Replaces the tensors of each quantised matrix by one weight, named MODULE.weight."""
    tensors: dict[str, Weight] = dict(stored)
    suffixes = _SUFFIXES[layout.packing]
    for name, codes in stored.items():
        module, _, suffix = name.rpartition(".")
        if suffix == suffixes[0] and len(codes.shape) == 2 and codes.dtype not in _FLOATS:
            names = [f"{module}.{suffix}" for suffix in suffixes]
            shape = _matrix_shape(layout, codes, stored.get(f"{module}.weight_shape"))
            _check_parts(layout, shape, names, stored)
            for part in (*names, f"{module}.weight_shape"):
                tensors.pop(part, None)
            scales, zeros, groups = stored[names[1]], stored.get(names[2]), stored.get(names[3])
            tensors[f"{module}.weight"] = PackedWeight(layout, shape, codes, scales, zeros, groups)
    return tensors


def _matrix_shape(
    layout: Layout, codes: StoredTensor, recorded: StoredTensor | None
) -> tuple[int, int]:
    """Returns the [out, in] shape of a packed matrix.

    `recorded` is the shape that compressed-tensors stores, since it pads a row's last word.
    """
    (height, width), per_word = codes.shape, 32 // layout.bits
    if recorded and recorded.shape == (2,) and recorded.dtype in ("I64", "I32"):
        return height, max(
            1, int(recorded.bytes(1, 2).view(f"<i{int(recorded.dtype[1:]) // 8}")[0])
        )
    shapes = {
        "int8": (height, width),
        "compressed": (height, width * per_word),
        "awq": (width * per_word, height),
    }
    return shapes.get(layout.packing, (width, height * per_word))


def _check_parts(
    layout: Layout, shape: tuple[int, int], names: list[str], stored: Mapping[str, StoredTensor]
) -> None:
    integers = ("I8",) if layout.packing == "int8" else ("I32",)
    dtypes = (integers, _FLOATS, integers, ("I32",))
    for name, wanted, allowed in zip(names, _part_shapes(layout, *shape), dtypes, strict=True):
        found = stored.get(name)
        if found is None and name not in names[: 2 if layout.symmetric else 3]:
            continue
        is_per_tensor = found and layout.packing == "int8" and found.shape in ((), (1,))
        if not found or found.dtype not in allowed or not (found.shape == wanted or is_per_tensor):
            raise InputError(
                f"{stored[names[0]].path}: {name} must be {allowed[0]} of the shape "
                f"{list(wanted)}, by the config. {CHECK_CONFIG}"
            )


def _part_shapes(layout: Layout, rows: int, columns: int) -> list[tuple[int, ...]]:
    per_word, groups = 32 // layout.bits, -(-columns // (layout.group or columns or 1))
    across, down = -(-columns // per_word), -(-rows // per_word)
    if layout.packing == "int8":
        return [(rows, columns), (rows, groups), (rows, groups), (columns,)]
    if layout.packing == "compressed":
        return [(rows, across), (rows, groups), (down, groups), (columns,)]
    codes = (columns, down) if layout.packing == "awq" else (across, rows)
    return [codes, (groups, rows), (groups, down), (columns,)]
