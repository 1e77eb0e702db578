"""Cuts a rank's shard out of each weight of a sharded graph."""

from dataclasses import dataclass, replace

import numpy as np

from finback.formats.base import Weight, Weights
from finback.formats.scaled import ScaledWeight
from finback.formats.tensor_file import StoredTensor
from finback.formats.views import RowRange
from finback.graph.graph import Graph
from finback.graph.ops import Param
from finback.quant.encoding import Encoding, Rows, to_floats
from finback.quant.integer import Blocks


def sliced(weights: Weights, graph: Graph) -> Weights:
    """Replaces each sharded tensor by this rank's shard, under the same name."""
    params = (param for node in graph.nodes for param in node.params)
    shares = {param.name: _share(weights[param.name], param) for param in params if param.part}
    return replace(weights, tensors={**weights.tensors, **shares})


def _share(weight: Weight, param: Param) -> Weight:
    assert param.part
    _, axis, start = param.part
    if axis == 0:
        return RowRange(weight, start, param.shape[0])
    on_blocks = start % (weight.encoding.block or 1) == 0
    if isinstance(weight, StoredTensor) or (isinstance(weight, ScaledWeight) and on_blocks):
        return weight.columns(start, param.shape[1])
    return _Columns(weight, param.shape, start)


@dataclass(frozen=True)
class _Columns:
    """A view of some columns of a weight. It reads whole rows, and then slices them."""

    whole: Weight
    shape: tuple[int, ...]
    first: int

    @property
    def encoding(self) -> Encoding:
        return self.whole.encoding

    def rows(self, start: int, stop: int) -> Rows:
        rows, end = self.whole.rows(start, stop), self.first + self.shape[1]
        if isinstance(rows, Blocks) and self.first % (block := rows.encoding.block) == 0:
            own = np.s_[:, self.first // block : -(-end // block)]
            return Blocks(
                rows.encoding, rows.codes[own], rows.scales[own], rows.zeros[own], self.shape[1]
            )
        return to_floats(rows)[:, self.first : end]
