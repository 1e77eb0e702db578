"""Recognising attention, in the builder's grouped-query and multi-head forms."""

import math
from dataclasses import dataclass
from typing import Any

from finback.formats.onnx import operators
from finback.formats.onnx.operators import Norm, Projection
from finback.formats.onnx.plumbing import Plumbing
from finback.formats.onnx.walker import ANY, Walker, require

# The attributes that each operator may have, with the values that they may take.
_GROUPED: dict[str, Any] = {
    "num_heads": ANY,
    "kv_num_heads": ANY,
    "scale": ANY,
    "do_rotary": [0, 1],
    "rotary_interleaved": [0],
    "local_window_size": [-1],
    "softcap": [0],
    "smooth_softmax": [-1, 0],
}
_MULTI_HEAD: dict[str, Any] = {"num_heads": ANY, "scale": ANY, "unidirectional": [0]}
_ROTARY: dict[str, Any] = {
    "interleaved": [0],
    "num_heads": [0],
    "rotary_embedding_dim": [0],
    "scale": [1],
}


@dataclass(frozen=True)
class Attention:
    projections: list[Projection]  # Q, K and V
    head_norms: list[Norm]  # of Q and K, or none
    tables: tuple[str, str] | None  # rope's cosines and sines, unless the layer has no rope
    cache: tuple[str, str, str, str]  # past keys and values, then present ones
    heads: int
    lengths: tuple[str, ...] = ()  # the values that tell it how much of the cache is in use


def attention(walker: Walker, plumbing: Plumbing, value: str) -> Attention:
    multi_head = walker.kind(value) == "MultiHeadAttention"
    found, scale = (_multi_head if multi_head else _grouped)(walker, plumbing, value)
    size = found.projections[0].weight.shape[0] / found.heads
    if found.tables:
        require(2 * walker.tensor(found.tables[0]).shape[1] == size, "rope turns part of a head")
    usual = not scale or math.isclose(scale, size**-0.5, rel_tol=1e-6)
    require(usual, f"{value} has the scale {scale}")
    return found


def _grouped(walker: Walker, plumbing: Plumbing, value: str) -> tuple[Attention, float]:
    inputs, form, outputs = walker.take(value, "GroupQueryAttention", 9, **_GROUPED)
    q, k, v, past_keys, past_values, last, total, cos, sin = inputs
    heads, kv_heads = form["num_heads"], form["kv_num_heads"]
    tables = (cos, sin) if form.get("do_rotary") else None
    if not tables and walker.kind(q) == "RotaryEmbedding":
        q, k, tables = _rotated(walker, plumbing, q, k)
    if tables:
        context, half = walker.tensor(tables[0]).shape
        plumbing.check_lengths(last, total, context)
        size = 2 * half
    else:
        size = operators.projection(walker, q).weight.shape[0] // (heads + 2 * kv_heads * (not k))

    if k:
        projections, norms = _projections(walker, q, k, v, size)
    else:
        widths = [count * size for count in (heads, kv_heads, kv_heads)]
        projections, norms = operators.projection(walker, q).split(widths), []
    require(projections[1].weight.shape[0] == kv_heads * size, f"{value} has other KV heads")
    cache = (past_keys, past_values, outputs[1], outputs[2])
    found = Attention(projections, norms, tables, cache, heads, (last, total))
    return found, form.get("scale", 0)


def _multi_head(walker: Walker, plumbing: Plumbing, value: str) -> tuple[Attention, float]:
    inputs, form, outputs = walker.take(value, "MultiHeadAttention", 8, **_MULTI_HEAD)
    q, k, v, bias, padding, mask, past_keys, past_values = inputs
    require(mask and not bias and not padding, f"{value} is masked or biased in an unknown way")
    context, half = walker.tensor(_rotary(walker, q)[2]).shape
    heads, cache = form["num_heads"], (past_keys, past_values, outputs[1], outputs[2])
    if not past_keys:
        k, past_keys, present_keys = plumbing.trace_repeat(k, heads, 2 * half)
        v, past_values, present_values = plumbing.trace_repeat(v, heads, 2 * half)
        cache = (past_keys, past_values, present_keys, present_values)
    plumbing.check_causal(mask, context)
    q, k, tables = _rotated(walker, plumbing, q, k)
    projections, norms = _projections(walker, q, k, v, 2 * half)
    return Attention(projections, norms, tables, cache, heads), form.get("scale", 0)


def _rotary(walker: Walker, value: str) -> list[str]:
    return walker.take(value, "RotaryEmbedding", 4, **_ROTARY)[0]


def _rotated(
    walker: Walker, plumbing: Plumbing, q: str, k: str
) -> tuple[str, str, tuple[str, str]]:
    (q, positions, cos, sin), (k, *others) = _rotary(walker, q), _rotary(walker, k)
    require(others == [positions, cos, sin], "queries and keys have different ropes")
    plumbing.check_positions(positions, walker.tensor(cos).shape[0])
    return q, k, (cos, sin)


def _projections(
    walker: Walker, q: str, k: str, v: str, size: int
) -> tuple[list[Projection], list[Norm]]:
    if walker.kind(q) != "Reshape":
        return [operators.projection(walker, value) for value in (q, k, v)], []
    projections, norms = [], []
    for value in (q, k):
        normed, together = walker.take(value, "Reshape", 2)[0]
        norms.append(operators.norm(walker, normed))
        projected, apart = walker.take(norms[-1].total, "Reshape", 2)[0]
        projections.append(operators.projection(walker, projected))
        shapes = [walker.constant(shape).tolist() for shape in (apart, together)]
        wanted = [[0, -1, size], [0, -1, projections[-1].weight.shape[0]]]
        require(shapes == wanted, f"{value} is reshaped oddly")
    return [*projections, operators.projection(walker, v)], norms
