"""Lazy weights that are quantised with an imatrix as they are read."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from finback.formats.base import Weight, Weights, slabs
from finback.graph.graph import Graph
from finback.graph.ops import Linear, Norm, Param, Value
from finback.graph.passes.rotate import integer_linears, rotated_linear
from finback.loading.calibration.imatrix import Imatrix
from finback.quant.encoding import FP32, Encoding, Floats
from finback.quant.imatrix import Moments, Rotation
from finback.quant.integer import Blocks
from finback.quant.quantize import search


def with_rotations(
    weights: Weights, graph: Graph, imatrix: Imatrix, replaced: Collection[Value] = ()
) -> Weights:
    """Returns `weights` plus the tensors that the graph's Hadamard-rotated layers need.

    These are the matrices, biases and input factors that `rotated(graph)` names. Each bias also
    corrects its matrix's mean rounding error, except for the layers in `replaced`, whose matrices
    another quantiser will produce.
    """
    rotation_of = cache(lambda value: Rotation(imatrix(value)))
    tensors: dict[str, Weight] = {}
    for node in integer_linears(graph):
        own, rotation = rotated_linear(node), partial(rotation_of, node.inputs[0])
        assert own.bias
        matrix = RotatedMatrix(weights, node.weight.name, own.weight, rotation)
        tensors[own.weight.name] = matrix
        bias = partial(_bias, weights, node, None if node.out in replaced else matrix)
        tensors[own.bias.name] = _Vector(own.bias.shape, bias)
        tensors[own.factors.name] = _Vector(own.factors.shape, lambda r=rotation: r().factors)  # type: ignore[misc]
    return replace(weights, tensors={**weights.tensors, **tensors})


def with_importance(weights: Weights, graph: Graph, imatrix: Imatrix) -> Weights:
    """Applies the imatrix for a runner that cannot rotate its activations.

    Each block's scale minimises the error weighted by its columns' importance. As in AWQ, the
    columns of a matrix that follows a norm are scaled, and the inverse is folded into that norm.
    """
    linears = [node for node in integer_linears(graph) if node is not graph.head]
    read = Counter(node.inputs[0] for node in linears)
    readers, tensors = graph.readers, dict[str, Weight]()
    norms = {
        norm.out: norm.weight
        for norm in graph.of_kind(Norm)
        if readers[norm.out] == read[norm.out] and norm.weight.shape == (norm.out.width,)
    }
    for value, param in norms.items():
        tensors[param.name] = _Vector(param.shape, partial(_folded, weights, param, imatrix, value))
    for node in linears:
        [x], param = node.inputs, node.weight
        tensors[param.name] = _WeightedMatrix(weights, param, partial(imatrix, x), x in norms)
    return replace(weights, tensors={**weights.tensors, **tensors})


class RotatedMatrix:
    def __init__(
        self, weights: Weights, source: str, param: Param, rotation: Callable[[], Rotation]
    ) -> None:
        self.shape, self.encoding, self.rotation = param.shape, param.encoding, rotation
        self._weights, self._source = weights, source
        self._errors = np.full(self.shape[0], np.nan, np.float32)

    def exact(self, start: int, stop: int) -> Floats:
        return self.rotation().weights(self._weights.floats(self._source, start, stop))

    def rows(self, start: int, stop: int) -> Blocks:
        rounded = self.encoding.encode(exact := self.exact(start, stop), search)
        assert isinstance(rounded, Blocks)
        self._errors[start:stop] = self.rotation().mean_error(exact, rounded)
        return rounded

    def mean_errors(self) -> Floats:
        """Returns the mean error that quantisation causes in each row's output.

        Only the rows that have not been read yet are quantised to find it.
        """
        for start, stop in slabs(self.shape):
            if np.isnan(self._errors[start:stop]).any():
                self.rows(start, stop)
        return self._errors


@dataclass(frozen=True)
class _WeightedMatrix:
    weights: Weights
    param: Param
    moments: Callable[[], Moments]
    scaled: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.shape

    @property
    def encoding(self) -> Encoding:
        return self.param.encoding

    def rows(self, start: int, stop: int) -> Blocks:
        rows, moments = self.weights.floats(self.param.name, start, stop), self.moments()
        scales = moments.scales if self.scaled else np.float32(1)
        importance = np.asarray(moments.importance / np.square(scales), np.float32)
        return search(rows * scales, self.encoding, importance)


@dataclass(frozen=True)
class _Vector:
    shape: tuple[int, ...]
    values: Callable[[], Floats]
    encoding: Encoding = FP32

    def rows(self, start: int, stop: int) -> Floats:
        return self.values()[start:stop]


def _bias(weights: Weights, node: Linear, corrected: RotatedMatrix | None) -> Floats:
    own = weights.floats(node.bias.name) if node.bias else np.zeros(node.out.width, np.float32)
    return own + corrected.mean_errors() if corrected else own


def _folded(weights: Weights, norm: Param, imatrix: Imatrix, value: Value) -> Floats:
    return weights.floats(norm.name) / imatrix(value).scales
