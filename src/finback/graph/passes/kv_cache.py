"""Chooses the dtype of each layer's KV cache.

Qwen2's biases and Qwen3's QK-norm create outlier key channels in the hundreds, for which 8 bits are
too few, so such layers stay at 16 bits. That is decided from the weights alone, and each token has
its own scale, so no request can affect another.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from finback.formats.base import Weights
from finback.graph.graph import Graph
from finback.graph.ops import Attention, Cached, Linear, Node, Norm, Param, Value
from finback.quant.encoding import Floats

_FP8_ROUNDING = 0.027  # e4m3's relative error, as a root mean square
_INT8_ROUNDING = 1 / 127 / 12**0.5  # int8's RMS error, relative to the largest channel
_TYPICAL = 2.0  # the assumed magnitude of a query or key channel before its bias
_TOLERATED = 0.25  # the largest acceptable error in an attention logit

ReadVector = Callable[[Param], Floats]


def with_int16_cache(graph: Graph) -> Graph:
    """Gives each MHA or GQA layer an int16 KV cache.

    MLA layers keep floats, since their latent serves as both key and value.
    """
    return graph.rewritten(
        lambda node: replace(node, dtype="int16") if isinstance(node, Attention) else node
    )


def with_8_bit_cache(graph: Graph, dtype: Literal["fp8", "int8"], weights: Weights | None) -> Graph:
    """Gives an 8-bit KV cache to each layer whose estimated rounding error is small enough.

    If `weights` is None, nothing is estimated and every layer gets an 8-bit cache.
    """
    makers = {node.out: node for node in graph.nodes}

    def read(param: Param) -> Floats:
        assert weights
        return weights.floats(param.name)

    def choose(node: Node) -> Node:
        if isinstance(node, Attention) and weights:
            error = _fp8_error if dtype == "fp8" else _int8_error
            if node.scale * error(*_sizes(node, makers, read)) >= _TOLERATED:
                return node
        return replace(node, dtype=dtype) if isinstance(node, Cached) else node

    return graph.rewritten(choose)


def key_factors(node: Attention, makers: Mapping[Value, Node], read: ReadVector) -> Floats:
    """Returns the factors by which an integer KV cache multiplies keys and divides queries.

    An outlier channel would otherwise set the scale of its whole key. As in SmoothQuant, these
    powers of two make keys and queries equally large in each channel, which minimises the rounding
    error of their product.
    """
    factors, pairs = _balancing(*_sizes(node, makers, read)), len(node.rope.frequencies)
    return np.concatenate([factors[:, :pairs], factors], axis=1).ravel()


def depends_on_weights(graph: Graph) -> bool:
    read = {value for node in graph.of_kind(Attention) for value in node.inputs}
    return any(_sizing_param(node) for node in graph.nodes if node.out in read)


def _sizing_param(maker: Node) -> Param | None:
    if isinstance(maker, Norm):
        return maker.weight
    return maker.bias if isinstance(maker, Linear) else None


def _fp8_error(q: Floats, k: Floats) -> float:
    return float(_FP8_ROUNDING * np.linalg.norm(q * k[:, None], axis=2).max() / np.sqrt(2))


def _int8_error(q: Floats, k: Floats) -> float:
    factors = _balancing(q, k)
    lengths = np.linalg.norm(q / factors[:, None], axis=2).max(1)
    return float(_INT8_ROUNDING * (lengths * (k * factors).max(1)).max())


def _balancing(q: Floats, k: Floats) -> Floats:
    least = 1e-3  # a norm's weight may be zero
    ratios = np.maximum(q.max(1), least) / np.maximum(k, least)
    return np.asarray(np.exp2(np.rint(np.log2(ratios) / 2)), np.float32)


def _sizes(
    node: Attention, makers: Mapping[Value, Node], read: ReadVector
) -> tuple[Floats, Floats]:
    """Returns the expected norms of the queries and the keys, for each RoPE pair of channels.

    Their shapes are [KV head, head, pair] and [KV head, pair].
    """
    q, k = (_pair_sizes(makers[x], node, read) for x in node.inputs[:2])
    return q.reshape(node.kv_heads, -1, q.shape[1]), k


def _pair_sizes(maker: Node, attention: Attention, read: ReadVector) -> Floats:
    """Returns, for each head, the expected norm of each pair of channels that RoPE rotates.

    A channel that RoPE leaves alone is scaled so that it counts for the right share of the error.
    """
    sizes = np.full(maker.out.width, _TYPICAL, np.float32)
    if param := _sizing_param(maker):
        values = np.resize(np.abs(read(param)), len(sizes))
        sizes = values if isinstance(maker, Norm) else sizes + values
    heads, pairs = sizes.reshape(-1, attention.head_size), len(attention.rope.frequencies)
    rotated = np.hypot(heads[:, :pairs], heads[:, pairs : 2 * pairs])
    return np.concatenate([rotated, heads[:, 2 * pairs :] * 2**0.25], axis=1)
