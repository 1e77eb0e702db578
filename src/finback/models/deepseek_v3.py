"""DeepSeek-V3, R1 and Kimi K2: latent attention, routed experts, and multi-token prediction."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from finback.files.documents import Count, Positive
from finback.graph.builder import Builder
from finback.graph.graph import Graph
from finback.graph.ops import Latent, Routing, Value
from finback.models.llama import EMBEDDING, HeadSize, Llama

_LATENT_EPSILON = 1e-6  # whatever the config's is


class DeepSeekV3(Llama):
    max_position_embeddings: Count = 32768
    q_lora_rank: int = Field(default=0, ge=0, le=1 << 40)  # 0 where queries are not compressed
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: HeadSize
    v_head_dim: Count
    rope_interleave: bool = True
    attention_bias: Literal[False] = False

    first_k_dense_replace: int = 3
    moe_intermediate_size: Count
    n_shared_experts: Count = 1
    n_routed_experts: int = Field(gt=0, le=4096)
    num_experts_per_tok: Count
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: int = 0

    def attention(self, g: Builder, index: int, name: str, x: Value) -> Value:
        width = self.num_attention_heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        cached = self.kv_lora_rank + self.qk_rope_head_dim
        kv = g.linear(f"{name}.kv_a_proj_with_mqa", x, cached, sensitive=True)
        if self.q_lora_rank:
            q = g.linear(f"{name}.q_a_proj", x, self.q_lora_rank)
            q = g.norm(f"{name}.q_a_layernorm", q, _LATENT_EPSILON)
            q = g.linear(f"{name}.q_b_proj", q, width)
        else:
            q = g.linear(f"{name}.q_proj", x, width)
        norm, up = f"{name}.kv_a_layernorm", f"{name}.kv_b_proj"
        heads = g.latent_attention(
            name, q, kv, self.latent, self.rope, norm=norm, up=up, epsilon=_LATENT_EPSILON
        )
        return g.linear(f"{name}.o_proj", heads, x.width)

    def feed_forward(self, g: Builder, index: int, name: str, x: Value) -> Value:
        if not self.has_experts(index):
            return self.mlp(g, name, x, self.intermediate_size)
        width = self.moe_intermediate_size
        return g.experts(
            name,
            x,
            self.routing,
            width,
            router=f"{name}.gate",
            bias=f"{name}.gate.e_score_correction_bias",
            modules=lambda i: [f"{name}.experts.{i}.{p}_proj" for p in ("gate", "up", "down")],
            shared=self.mlp(g, f"{name}.shared_experts", x, self.n_shared_experts * width),
        )

    def mtp_graph(self) -> Graph:
        """The checkpoint's second copies of the embedding and the head are not read."""
        g, name, epsilon = Builder(), f"model.layers.{self.num_hidden_layers}", self.rms_norm_eps
        hidden = g.norm(f"{name}.hnorm", g.input("hidden", self.hidden_size), epsilon)
        token = g.embed(EMBEDDING, self.vocab_size, self.hidden_size)
        pair = g.concat(f"{name}.pair", g.norm(f"{name}.enorm", token, epsilon), hidden)
        x = g.linear(f"{name}.eh_proj", pair, self.hidden_size)
        x = self.layer(g, self.num_hidden_layers, x)
        return g.finish(logits=self.head(g, g.norm(f"{name}.shared_head.norm", x, epsilon)))

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def has_bias(self, projection: str) -> bool:
        return False

    @property
    def mtp_modules(self) -> tuple[str, ...]:
        has_one = self.num_nextn_predict_layers > 0
        return (f"model.layers.{self.num_hidden_layers}.",) if has_one else ()

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def latent(self) -> Latent:
        # YaRN's gain goes into the scale, since only a part of each head passes through rope.
        gain = self.scaling.yarn_gain(self.scaling.mscale_all_dim)
        sizes = self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        scale = gain**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)
        return Latent(self.kv_lora_rank, *sizes, scale, self.rope_interleave)

    @property
    def routing(self) -> Routing:
        counts = self.n_routed_experts, self.num_experts_per_tok, self.n_group, self.topk_group
        return Routing(*counts, self.routed_scaling_factor, self.norm_topk_prob)

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        experts, groups, chosen = self.n_routed_experts, self.n_group, self.num_experts_per_tok
        if experts % groups:
            raise ValueError(f"n_group must divide the {experts} experts")
        if self.topk_group > groups or chosen > self.topk_group * experts // groups:
            raise ValueError(f"topk_group must be at most {groups}, and hold {chosen} experts")
        return self
