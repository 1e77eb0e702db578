"""Qwen3: Qwen2 with a norm on each head of the queries and keys, in place of the biases."""

from finback.graph.builder import Builder
from finback.graph.ops import Value
from finback.models.llama import HeadSize
from finback.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    head_dim: HeadSize | None = 128

    def qkv(self, g: Builder, name: str, x: Value) -> tuple[Value, Value, Value]:
        q, k, v = super().qkv(g, name, x)
        q = g.norm(f"{name}.q_norm", q, self.rms_norm_eps, self.head_size)
        k = g.norm(f"{name}.k_norm", k, self.rms_norm_eps, self.head_size)
        return q, k, v

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ("q_proj", "k_proj", "v_proj", "o_proj")
