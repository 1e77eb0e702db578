"""Weight absorption for MLA: splits the up-projection into two matrices for each head, so that only
latents are cached.

One matrix projects a query into the latent space. The other turns a sum of latents into a value.
"""

from dataclasses import dataclass, replace

from finback._core import PANEL
from finback.formats.base import Weight, Weights
from finback.graph.graph import Graph
from finback.graph.ops import LatentAttention, Param
from finback.quant.encoding import FP32, Encoding, Floats, pad, to_floats


def absorbed(node: LatentAttention) -> tuple[Param, Param]:
    """Returns MLA's absorbed key and value matrices, with each head padded to a multiple of 32
    rows."""

    def stacked(half: str, rows: int, columns: int, own: Encoding | None) -> Param:
        shape = (node.heads * -(-rows // PANEL) * PANEL, columns)
        return Param(f"{node.up.name}:{half}", shape, own or node.up.encoding)

    rank, plain, value = node.latent.rank, node.latent.nope_dim, node.latent.value_dim
    keys, values = node.halves
    return stacked("keys", rank, plain, keys), stacked("values", value, rank, values)


def with_absorbed(weights: Weights, graph: Graph) -> Weights:
    halves = {
        param.name: _Half(weights[node.up.name], node, param.shape, keys=index == 0)
        for node in graph.of_kind(LatentAttention)
        for index, param in enumerate(absorbed(node))
        if not node.halves[index]
    }
    return replace(weights, tensors={**weights.tensors, **halves})


@dataclass(frozen=True)
class _Half:
    up: Weight
    node: LatentAttention
    shape: tuple[int, ...]
    keys: bool
    encoding: Encoding = FP32

    def rows(self, start: int, stop: int) -> Floats:
        latent, height = self.node.latent, self.shape[0] // self.node.heads
        first, end, size = (
            start // height,
            -(-stop // height),
            latent.nope_dim + latent.value_dim,
        )
        heads = to_floats(self.up.rows(first * size, end * size)).reshape(-1, size, latent.rank)
        keys, values = heads[:, : latent.nope_dim], heads[:, latent.nope_dim :]
        rows = pad(keys.transpose(0, 2, 1) if self.keys else values, 1, PANEL)
        return rows.reshape(-1, self.shape[1])[start - first * height : stop - first * height]
