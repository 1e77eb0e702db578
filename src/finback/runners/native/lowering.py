"""From a graph to a C++ plan."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback import _core
from finback._core import PANEL
from finback.checkpoint.rope import Rope
from finback.models.footprint import kv_bytes
from finback.models.graph import Attention, Embed, Graph, Input, Linear, Norm, Param, Value
from finback.quant.encoding import Bytes, Floats
from finback.runners.native.buffers import Buffer, Buffers, Form, allocate, reserve
from finback.runners.native.fusion import Gated, Narrow, Products, Step, fuse
from finback.runners.native.layout import Packed


class Program:
    """A plan, with all the memory that it borrows."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[Packed, Bytes],
        plan: _core.Plan,
        *,
        max_rows: int,
        page_count: int,
        kept: Collection[Value],
    ) -> None:
        self.plan = plan
        self.buffers: Buffers = {}
        self.inputs: dict[Value, Floats] = {}
        self.caches: list[NDArray[Any]] = []
        self._weights, self._max_rows, self._page_count = weights, max_rows, page_count
        self._cache_type = np.dtype(f"f{kv_bytes(graph)}")
        self._angles: dict[Rope, Buffer] = {}
        self._borrowed: list[object] = []

        steps = fuse(graph)
        for step, (inputs, outputs) in zip(steps, allocate(steps, kept, max_rows), strict=True):
            self._lower(step, inputs, outputs)
            self._borrowed += outputs.values()
            self.buffers |= {value: outputs[value] for value in kept if value in outputs}

    def table(self, param: Param) -> _core.Table:
        packed = Packed(param, "table")
        return _core.Table(self._weights[packed], packed.format)

    def _lower(self, step: Step, inputs: Buffers, outputs: Buffers) -> None:
        source: dict[Value | None, _core.Activation] = {v: b.activation for v, b in inputs.items()}
        target = {v: b.activation for v, b in outputs.items()}
        match step:
            case Input(out):
                self.inputs[out] = outputs[out].rows
            case Embed(out, _, table):
                self.plan.embed(self.table(table), target[out])
            case Norm(out, (x,), weight, epsilon):
                groups = x.width // weight.shape[0]
                scales = self._vector(weight)[: weight.shape[0]]
                self.plan.norm(source[x], scales, groups, epsilon, target[out])
            case Products(x, products):
                projections = [
                    self._projection(p.linear, target[p.out], source.get(p.residual))
                    for p in products
                ]
                self.plan.linear(source[x], projections)
            case Gated(x, gate, up, out):
                pair = (self._projection(linear, target[out]) for linear in (gate, up))
                self.plan.gated(source[x], *pair)
            case Attention(out, (q, k, v), size, rope):
                angles = self._angles_of(rope).activation
                shape = (self._page_count, step.kv_heads, 2, PANEL, -(-size // PANEL) * PANEL)
                self.caches.append(cache := reserve(shape, self._cache_type))
                qkv = source[q], source[k], source[v]
                self.plan.attention(cache, step.heads, size, *qkv, angles, step.scale, target[out])
            case Narrow(values):
                self.plan.narrow([(source[value], target[value]) for value in values])

    def _vector(self, param: Param) -> Floats:
        return self._weights[Packed(param, "vector")].view(np.float32)

    def _projection(
        self, linear: Linear, out: _core.Activation, residual: _core.Activation | None = None
    ) -> _core.Projection:
        packed = Packed(linear.weight, "matrix")
        matrix = _core.Matrix(self._weights[packed], packed.format, packed.parts)
        bias = self._vector(linear.bias) if linear.bias else None
        return _core.Projection(matrix, bias, residual, out)

    def _angles_of(self, rope: Rope) -> Buffer:
        """Computed once a pass for all layers, and for its positions only: there is no table."""
        if rope not in self._angles:
            frequencies = np.array(rope.frequencies, np.float32)
            self._angles[rope] = Buffer(Form(2 * len(frequencies), True, False), self._max_rows)
            self._borrowed.append(frequencies)
            self.plan.angles(frequencies, rope.gain, self._angles[rope].activation)
        return self._angles[rope]
