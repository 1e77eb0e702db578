"""Weights on the device, streamed there a slab at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finback import progress
from finback.checkpoint.base import Weights, slabs
from finback.models.graph import Param
from finback.parallel import ordered_map
from finback.quant.encoding import FP32, Blocks, Encoding, Rows, pack_codes
from finback.runners.torch.fusion import Stack

FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Matrix:
    """[out, in], as floats or in the layout of ONNX's MatMulNBits: (code - zero) * scale."""

    encoding: Encoding
    columns: int
    data: Tensor  # floats, or bytes of codes in whole blocks; of 4 bits, the low nibble is first
    scales: Tensor | None = None  # fp16, [row, block]
    zeros: Tensor | None = None  # bytes, [row, block]; absent if all are the middle code

    @classmethod
    def empty(cls, encoding: Encoding, rows: int, columns: int, place: torch.device) -> Self:
        def part(width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((rows, width), dtype=dtype, device=place)

        if not encoding.quantized:
            return cls(encoding, columns, part(columns, encoding.dtype))
        blocks = -(-columns // encoding.block)
        codes = part(blocks * encoding.block * encoding.bits // 8, torch.uint8)
        zeros = None if encoding.symmetric else part(blocks, torch.uint8)
        return cls(encoding, columns, codes, part(blocks, torch.float16), zeros)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.data, self.scales, self.zeros) if part is not None]

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        return Matrix(self.encoding, self.columns, *(part[rows] for part in self.parts))

    def fill(self, packed: list[NDArray[Any]]) -> None:
        for part, array in zip(self.parts, packed, strict=False):
            # As bytes, since torch does not know NumPy's bf16.
            data = torch.from_numpy(np.require(array, requirements=["C", "W"]).view(np.uint8))
            part.copy_(data.view(part.dtype))


def pack(rows: Rows, encoding: Encoding) -> list[NDArray[Any]]:
    """The parts of a matrix in this encoding, whose codes may be wider than those of the rows."""
    if not isinstance(rows, Blocks):
        return [rows]
    shift = np.uint8(2 ** (encoding.bits - 1) - 2 ** (rows.encoding.bits - 1))
    codes = pack_codes(rows.codes.reshape(len(rows), -1) + shift, encoding.bits)
    return [codes, rows.scales.astype(np.float16), rows.zeros + shift]


class Loader:
    """Hands out empty matrices, and fills them all at the end."""

    def __init__(self, weights: Weights, place: torch.device) -> None:
        self._weights, self._place = weights, place
        self._matrices: dict[Stack, Matrix] = {}

    def vector(self, param: Param) -> Tensor:
        values = self._weights.read(param.name, FP32, 0, param.shape[0])
        return torch.tensor(values, device=self._place)

    def biases(self, stack: Stack, biases: Iterable[Param | None]) -> Tensor | None:
        """In the order of the stack's rows."""
        given = [
            (rows, bias) for (_, rows), bias in zip(_places(stack), biases, strict=True) if bias
        ]
        if not given:
            return None
        together = torch.zeros(len(self.matrix(stack)), dtype=torch.float32, device=self._place)
        for rows, bias in given:
            together[rows] = self.vector(bias)
        return together

    def matrix(self, stack: Stack) -> Matrix:
        if stack not in self._matrices:  # tied weights are asked for twice
            rows, columns = sum(p.shape[0] for p in stack.params), stack.params[0].shape[1]
            self._matrices[stack] = Matrix.empty(stack.encoding, rows, columns, self._place)
        return self._matrices[stack]

    def fill(self, threads: int) -> None:
        def read(job: tuple[Param, int, int, Matrix]) -> tuple[Matrix, list[NDArray[Any]]]:
            param, start, stop, target = job
            rows = self._weights.read(param.name, param.encoding, start, stop)
            return target, pack(rows, target.encoding)

        jobs = (
            (param, start, stop, matrix[rows][start:stop])
            for stack, matrix in self._matrices.items()
            for param, rows in _places(stack)
            for start, stop in slabs(param.shape)
        )
        with progress.track("Loading", sum(map(_size, self._matrices.values()))) as advance:
            for target, packed in ordered_map(read, jobs, threads):
                target.fill(packed)
                advance(_size(target))


def _places(stack: Stack) -> Iterator[tuple[Param, slice]]:
    start = 0
    for index, param in enumerate(stack.params):
        stop = start + param.shape[0]
        in_turns = slice(index, None, len(stack.params))
        yield param, in_turns if stack.interleaved else slice(start, stop)
        start = stop


def _size(matrix: Matrix) -> int:
    return sum(part.nbytes for part in matrix.parts)
