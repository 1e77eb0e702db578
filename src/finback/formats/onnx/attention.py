"""Recognises the GroupQueryAttention and MultiHeadAttention subgraphs of GenAI's builder."""

import math
from dataclasses import dataclass
from typing import Any

from finback.formats.onnx import operators
from finback.formats.onnx.operators import Norm, Projection
from finback.formats.onnx.prober import Prober
from finback.formats.onnx.rope_tables import RopeTables, TableReader
from finback.formats.onnx.walker import ANY, Walker, require

# The attributes that each operator may have, with the values that they may take.
_GROUPED: dict[str, Any] = {
    "num_heads": ANY,
    "kv_num_heads": ANY,
    "scale": ANY,
    "do_rotary": [0, 1],
    "rotary_interleaved": [0],
    "local_window_size": ANY,
    "sliding_window_cache": [0, 1],  # affects only the layout of ONNX Runtime's KV cache
    "softcap": [0],
    "smooth_softmax": [-1, 0],
}
_MULTI_HEAD: dict[str, Any] = {"num_heads": ANY, "scale": ANY, "unidirectional": [0]}
_ROTARY: dict[str, Any] = {
    "interleaved": [0],
    "num_heads": ANY,
    "rotary_embedding_dim": ANY,
    "scale": [1],
}


@dataclass(frozen=True)
class Attention:
    projections: list[Projection]  # Q, K and V
    head_norms: list[Norm]  # QK-norm's two norms, if the layer has them
    tables: RopeTables | None  # None if the layer has no RoPE
    cache: tuple[str, str, str, str]  # past keys and values, then present ones
    heads: int
    lengths: tuple[str, ...] = ()  # the inputs that give the used length of the KV cache
    window: int = 0


class AttentionReader:
    def __init__(self, walker: Walker, prober: Prober) -> None:
        self._walker, self._prober = walker, prober
        self._tables = TableReader(walker, prober)

    def read(self, value: str, width: int) -> Attention:
        """Recognises the attention that outputs `value`, which is `width` columns wide."""
        multi_head = self._walker.kind(value) == "MultiHeadAttention"
        found, scale = (self._multi_head if multi_head else self._grouped)(value, width)
        size = width / found.heads
        require(found.projections[0].weight.shape[0] == width, f"{value} has other heads")
        require(not found.tables or found.tables.rotary_dim <= size, "RoPE is wider than a head")
        usual = not scale or math.isclose(scale, size**-0.5, rel_tol=1e-6)
        require(usual, f"{value} has the scale {scale}")
        return found

    def _grouped(self, value: str, width: int) -> tuple[Attention, float]:
        walker = self._walker
        inputs, form, outputs = walker.take(value, "GroupQueryAttention", 9, **_GROUPED)
        q, k, v, past_keys, past_values, last, total, cos, sin = inputs
        heads, kv_heads, size = form["num_heads"], form["kv_num_heads"], width // form["num_heads"]
        tables = self._tables.read(cos, sin) if form.get("do_rotary") else None
        if not tables and walker.kind(q) == "RotaryEmbedding":
            q, k, tables = self._rotated(q, k, size, (heads, kv_heads))
        if tables:
            self._prober.check_lengths(last, total, tables.context)

        if k:
            projections, norms = _projections(walker, q, k, v, size)
        else:
            widths = [count * size for count in (heads, kv_heads, kv_heads)]
            projections, norms = operators.projection(walker, q).split(widths), []
        require(projections[1].weight.shape[0] == kv_heads * size, f"{value} has other KV heads")
        window = form.get("local_window_size", -1)
        require(window == -1 or window > 0, f"{value} has local_window_size={window}")
        cache = (past_keys, past_values, outputs[1], outputs[2])
        found = Attention(projections, norms, tables, cache, heads, (last, total), max(window, 0))
        return found, form.get("scale", 0)

    def _multi_head(self, value: str, width: int) -> tuple[Attention, float]:
        walker, prober = self._walker, self._prober
        inputs, form, outputs = walker.take(value, "MultiHeadAttention", 8, **_MULTI_HEAD)
        q, k, v, bias, padding, mask, past_keys, past_values = inputs
        is_plain = mask and not bias and not padding
        require(is_plain, f"{value} is masked or biased in an unknown way")
        heads, cache = form["num_heads"], (past_keys, past_values, outputs[1], outputs[2])
        size = width // heads
        if not past_keys:
            k, past_keys, present_keys = prober.trace_repeat(k, heads, size)
            v, past_values, present_values = prober.trace_repeat(v, heads, size)
            cache = (past_keys, past_values, present_keys, present_values)
        kv_heads = operators.projection(walker, v).weight.shape[0] // size
        q, k, tables = self._rotated(q, k, size, (heads, kv_heads))
        prober.check_causal(mask, tables.context)
        projections, norms = _projections(walker, q, k, v, size)
        return Attention(projections, norms, tables, cache, heads), form.get("scale", 0)

    def _rotated(
        self, q: str, k: str, size: int, heads: tuple[int, int]
    ) -> tuple[str, str, RopeTables]:
        found = []
        for value, count in zip((q, k), heads, strict=True):
            (x, ids, cos, sin), form, _ = self._walker.take(value, "RotaryEmbedding", 4, **_ROTARY)
            found.append((x, tables := self._tables.read(cos, sin, ids)))
            # Without both attributes, RotaryEmbedding assumes that its tables span a whole head.
            told = form.get("num_heads", 0), form.get("rotary_embedding_dim", 0)
            is_whole = told in ((0, 0), (count, 0)) and tables.rotary_dim == size
            require(
                is_whole or told == (count, tables.rotary_dim),
                f"{value} rotates heads of another size",
            )
        (q, tables), (k, others) = found
        require(tables is others, "queries and keys have different RoPE tables")
        return q, k, tables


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
