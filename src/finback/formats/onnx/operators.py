"""Recognises ONNX's matmuls, norms and embedding, and wraps their initializers as weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from finback.formats.base import Weight
from finback.formats.onnx.graph_file import Tensor
from finback.formats.onnx.walker import ANY, NotLiftable, Walker, require
from finback.formats.views import RowRange
from finback.quant.encoding import Encoding
from finback.quant.integer import Blocks, Integer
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
    """A quantised initializer with the codes, scales and zero points that the file holds."""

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


@dataclass(frozen=True)
class Projection:
    x: str
    weight: Weight
    bias: Weight | None = None

    def split(self, widths: list[int]) -> list["Projection"]:
        require(sum(widths) == self.weight.shape[0], "a packed matmul has other widths")
        firsts = [sum(widths[:i]) for i in range(len(widths))]
        return [
            Projection(
                self.x, RowRange(self.weight, *rows), self.bias and RowRange(self.bias, *rows)
            )
            for rows in zip(firsts, widths, strict=True)
        ]


@dataclass(frozen=True)
class Norm:
    terms: tuple[str, ...]  # the input, or the two terms of a fused residual add
    total: str  # the value that is normalised: the sum of the terms
    weight: Weight
    epsilon: float


def floats(walker: Walker, name: str, *, transposed: bool = False) -> FloatWeight:
    tensor = walker.tensor(name)
    return FloatWeight(tensor, float_encoding(tensor), transposed)


def projection(walker: Walker, value: str) -> Projection:
    kind = walker.kind(value)
    if kind == "Split":
        (whole, widths), _, outputs = walker.take(value, kind, 2, output=None, axis=[-1, 2])
        return projection(walker, whole).split(walker.constant(widths).tolist())[
            outputs.index(value)
        ]
    if kind == "Add":
        terms = walker.take(value, kind, 2)[0]
        branch, bias = sorted(terms, key=lambda name: name in walker.file.initializers)
        found = projection(walker, branch)
        require(found.bias is None, f"{value} adds a second bias")
        return replace(found, bias=floats(walker, bias))
    if kind != "MatMulNBits":
        x, matrix = walker.take(value, "MatMul", 2)[0]
        return Projection(x, floats(walker, matrix, transposed=True))

    allowed = {"K": ANY, "N": ANY, "block_size": ANY, "bits": [4, 8], "accuracy_level": range(5)}
    (x, *parts, order, bias), form, _ = walker.take(value, kind, 6, **allowed)
    require(not order, f"{value} comes from weights in another order")
    weight = _blocks(walker, parts, (form["N"], form["K"]), form.get("bits", 4), form["block_size"])
    return Projection(x, weight, floats(walker, bias) if bias else None)


def norm(walker: Walker, value: str) -> Norm:
    if walker.kind(value) == "SkipSimplifiedLayerNormalization":
        (*terms, weight), form, outputs = walker.take(
            value, "SkipSimplifiedLayerNormalization", 3, epsilon=ANY
        )
        return Norm(tuple(terms), outputs[3], floats(walker, weight), form.get("epsilon", 1e-12))
    allowed = {"epsilon": ANY, "axis": [-1], "stash_type": [1]}
    (x, weight), form, _ = walker.take(value, "SimplifiedLayerNormalization", 2, **allowed)
    return Norm((x,), x, floats(walker, weight), form.get("epsilon", 1e-5))


def embedding(walker: Walker, value: str) -> tuple[str, Weight]:
    """Recognises an embedding lookup, and returns the name of its input and its table."""
    if walker.kind(value) != "GatherBlockQuantized":
        table, tokens = walker.take(value, "Gather", 2, axis=[0])[0]
        tied = walker.kind(table) == "Transpose"  # to the output layer's [in, out]
        if tied:
            [table], _, _ = walker.take(table, "Transpose", 1, perm=[[1, 0]])
        return tokens, floats(walker, table, transposed=tied)
    allowed = {"bits": [4, 8], "block_size": ANY, "gather_axis": [0], "quantize_axis": [1, -1]}
    (codes, tokens, *parts), form, _ = walker.take(value, "GatherBlockQuantized", 4, **allowed)
    data, bits = walker.tensor(codes), form.get("bits", 4)
    columns = data.shape[1] * (8 // bits if data.proto.data_type == onnx.TensorProto.UINT8 else 1)
    shape = (data.shape[0], columns)
    return tokens, _blocks(walker, [codes, *parts], shape, bits, form.get("block_size", 128))


def _blocks(
    walker: Walker, names: list[str], shape: tuple[int, int], bits: int, block: int
) -> Weight:
    codes, scales, zeros = names
    encoding = Integer(bits, block, symmetric=not zeros)
    points = walker.tensor(zeros) if zeros else None
    weight = BlockWeight(walker.tensor(codes), walker.tensor(scales), points, shape, encoding)
    weight.check()
    return weight
