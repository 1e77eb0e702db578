"""Initializers as lazy weights, with the codes and scales that the file holds."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from finback.formats.onnx.graph_file import Tensor
from finback.formats.onnx.walker import NotLiftable, require
from finback.quant.encoding import Encoding
from finback.quant.integer import Blocks
from finback.quant.registry import ENCODINGS


def float_encoding(tensor: Tensor) -> Encoding:
    if tensor.floats is None:
        raise NotLiftable(f"{tensor.proto.name} holds {tensor.dtype}, not floats")
    return ENCODINGS[tensor.floats]


@dataclass(frozen=True)
class FloatWeight:
    tensor: Tensor
    encoding: Encoding
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[:: -1 if self.transposed else 1]

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        values = self.tensor.flat().reshape(self.tensor.shape)
        if self.transposed:
            return np.array(values[:, start:stop]).T
        return np.array(values[start:stop])


@dataclass(frozen=True)
class BlockWeight:
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    shape: tuple[int, ...]
    encoding: Encoding

    def check(self) -> None:
        (rows, columns), encoding = self.shape, self.encoding
        count, name = -(-columns // encoding.block), self.codes.proto.name
        require(encoding.block >= 16 and encoding.block.bit_count() == 1, f"{name} has odd blocks")
        float_encoding(self.scales)
        sizes = [self.codes.size * 8 // encoding.bits, math.prod(self.scales.shape)]
        require(sizes == [rows * count * encoding.block, rows * count], f"{name} has an odd size")
        require(self.codes.dtype == np.uint8, f"{name} holds {self.codes.dtype}")
        if zeros := self.zeros:
            packed = zeros.proto.data_type == onnx.TensorProto.UINT8
            wanted = rows * -(-count * encoding.bits // 8)
            require(packed and zeros.size == wanted, f"{name} has zero points of an unknown form")
        require(self.codes.proto.data_type != onnx.TensorProto.UINT4, f"{name} is unsigned")

    def rows(self, start: int, stop: int) -> Blocks:
        def part(tensor: Tensor) -> NDArray[Any]:
            return np.array(tensor.flat().reshape(self.shape[0], -1)[start:stop])

        bits, scales = self.encoding.bits, part(self.scales).astype(np.float32)
        codes = self.encoding.unpack(part(self.codes)).reshape(*scales.shape, -1)
        if self.codes.proto.data_type == onnx.TensorProto.INT4:
            codes ^= 8
        zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
        if self.zeros:
            zeros = self.encoding.unpack(part(self.zeros))[:, : scales.shape[1]]
        return Blocks(self.encoding, codes, scales, zeros, self.shape[1])
