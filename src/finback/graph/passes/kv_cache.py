"""Which layers can keep their cache in FP8.

Its three bits of fraction are too few for a key channel in the hundreds, as Qwen2's biases and
Qwen3's norms make some, and no scale helps a float. Such layers stay at 16 bits. That is decided
from the weights alone, and nothing is scaled, so no request can affect another.
"""

from dataclasses import replace

import numpy as np

from finback.formats.base import Weights
from finback.graph.graph import Graph
from finback.graph.ops import Attention, Cached, Linear, Node, Norm, Param
from finback.quant.encoding import Floats, to_floats

_ROUNDING = 0.027  # e4m3's relative error, as a root mean square
_TYPICAL = 2.0  # the size of a query's or key's channel, before its bias
_TOLERATED = 0.25  # error in a score


def with_fp8_cache(graph: Graph, weights: Weights | None = None) -> Graph:
    """Without weights, as if every layer could."""
    makers = {node.out: node for node in graph.nodes}

    def choose(node: Node) -> Node:
        if isinstance(node, Attention) and weights:
            q, k = (_pair_sizes(makers[x], node, weights) for x in node.inputs[:2])
            products = q.reshape(node.kv_heads, -1, q.shape[1]) * k[:, None]
            error = node.scale * _ROUNDING * np.linalg.norm(products, axis=2).max() / np.sqrt(2)
            return replace(node, fp8=bool(error < _TOLERATED))
        return replace(node, fp8=True) if isinstance(node, Cached) else node

    return graph.rewritten(choose)


def depends_on_weights(graph: Graph) -> bool:
    read = {value for node in graph.of_kind(Attention) for value in node.inputs}
    return any(_sizing_param(node) for node in graph.nodes if node.out in read)


def _sizing_param(maker: Node) -> Param | None:
    if isinstance(maker, Norm):
        return maker.weight
    return maker.bias if isinstance(maker, Linear) else None


def _pair_sizes(maker: Node, attention: Attention, weights: Weights) -> Floats:
    """For each head, the expected length of each pair of channels that rope turns together.
    A channel that it leaves is scaled to add as much error by itself."""
    sizes = np.full(maker.out.width, _TYPICAL, np.float32)
    if param := _sizing_param(maker):
        values = np.resize(
            np.abs(to_floats(weights[param.name].rows(0, param.shape[0]))), len(sizes)
        )
        sizes = values if isinstance(maker, Norm) else sizes + values
    heads, pairs = sizes.reshape(-1, attention.head_size), len(attention.rope.frequencies)
    turned = np.hypot(heads[:, :pairs], heads[:, pairs : 2 * pairs])
    return np.concatenate([turned, heads[:, 2 * pairs :] * 2**0.25], axis=1)
