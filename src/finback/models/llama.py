"""Llama. The other families change a part of its decoder."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from finback.files.documents import Count, Positive
from finback.graph.builder import Builder
from finback.graph.graph import Graph
from finback.graph.ops import Rope, Value
from finback.models.base import Config
from finback.models.rope import RopeParameters, Theta, WholeHead

EMBEDDING = "model.embed_tokens"
HeadSize = Annotated[int, Field(gt=0, le=4096, multiple_of=2)]


class Llama(Config):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: HeadSize | None = None
    max_position_embeddings: Count = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Theta = 1e4
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    original_max_position_embeddings: Count | None = None
    use_long_factor: bool = False  # of LongRoPE; Finback's own, which `for_context` sets
    # Any other value would need another rope.
    partial_rotary_factor: WholeHead = 1.0
    use_mrope: Literal[False] = False
    rope_interleaved: Literal[False] = False

    def graph(self) -> Graph:
        g = Builder()
        x = g.embed(EMBEDDING, self.vocab_size, self.hidden_size)
        for index in range(self.num_hidden_layers):
            x = self.layer(g, index, x)
        return g.finish(logits=self.head(g, g.norm("model.norm", x, self.rms_norm_eps)))

    def layer(self, g: Builder, index: int, x: Value) -> Value:
        name = f"model.layers.{index}"
        h = g.norm(f"{name}.input_layernorm", x, self.rms_norm_eps)
        x = g.add(f"{name}.attended", x, self.attention(g, index, f"{name}.self_attn", h))
        h = g.norm(f"{name}.post_attention_layernorm", x, self.rms_norm_eps)
        return g.add(name, x, self.feed_forward(g, index, f"{name}.mlp", h))

    def attention(self, g: Builder, index: int, name: str, x: Value) -> Value:
        q, k, v = self.qkv(g, name, x)
        rope, window = self.layer_rope(index), self.window(index)
        heads = g.attention(name, q, k, v, self.head_size, rope, window=window)
        return g.linear(f"{name}.o_proj", heads, x.width, bias=self.has_bias("o_proj"))

    def qkv(self, g: Builder, name: str, x: Value) -> tuple[Value, Value, Value]:
        # Keys and values are small, and cause over a quarter of what 4 bits lose.
        def project(part: str, heads: int, *, sensitive: bool = True) -> Value:
            width, bias = heads * self.head_size, self.has_bias(part)
            return g.linear(f"{name}.{part}", x, width, bias=bias, sensitive=sensitive)

        q = project("q_proj", self.num_attention_heads, sensitive=False)
        return q, project("k_proj", self.kv_heads), project("v_proj", self.kv_heads)

    def feed_forward(self, g: Builder, index: int, name: str, x: Value) -> Value:
        return self.mlp(g, name, x, self.intermediate_size)

    def mlp(self, g: Builder, name: str, x: Value, width: int) -> Value:
        gate = g.linear(f"{name}.gate_proj", x, width, bias=self.has_bias("gate_proj"))
        up = g.linear(f"{name}.up_proj", x, width, bias=self.has_bias("up_proj"))
        hidden = g.swiglu(f"{name}.act_fn", gate, up)
        return g.linear(f"{name}.down_proj", hidden, x.width, bias=self.has_bias("down_proj"))

    def head(self, g: Builder, x: Value) -> Value:
        tied_to = EMBEDDING if self.tie_word_embeddings else None
        return g.linear("lm_head", x, self.vocab_size, tied_to=tied_to)

    def has_bias(self, projection: str) -> bool:
        in_mlp = projection in ("gate_proj", "up_proj", "down_proj")
        return self.mlp_bias if in_mlp else self.attention_bias

    def layer_rope(self, index: int) -> Rope:
        return self.rope

    def layer_window(self, index: int) -> int | None:
        """How far back a layer attends, if not to the start."""
        return None

    def window(self, index: int) -> int:
        """As the graph has it: 0 also where it spans the whole context."""
        window = self.layer_window(index) or 0
        return window if window < self.context else 0

    @property
    def default_context(self) -> int:
        """transformers changes LongRoPE's factors once a sequence outgrows the original length. A
        cache cannot follow that, so a load has one set, and by default the short one."""
        scaling = self.scaling
        differ = scaling.short_factor != scaling.long_factor
        return min(self.original_context, self.context) if differ else self.context

    def for_context(self, context: int) -> Self:
        if (long := context > self.default_context) == self.use_long_factor:
            return self
        return self.model_validate(self.model_dump(exclude_unset=True) | {"use_long_factor": long})

    @property
    def original_context(self) -> int:
        """The length that it was first trained at."""
        inner = self.scaling.original_max_position_embeddings
        return self.original_max_position_embeddings or inner or self.max_position_embeddings

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def turned(self) -> int:
        """Of each head, the columns that take rope."""
        return self.head_size

    @property
    def scaling(self) -> RopeParameters:
        """As in transformers, a rope_scaling that someone added to a newer config wins."""
        given = (self.rope_scaling, self.rope_parameters)
        return next((each for each in given if each and each.model_fields_set), RopeParameters())

    @cached_property
    def rope(self) -> Rope:
        newer = self.rope_parameters and self.rope_parameters.rope_theta
        theta = self.scaling.rope_theta or newer or self.rope_theta
        if self.scaling.kind == "longrope":
            lengths = self.original_context, self.max_position_embeddings
            return self.scaling.longrope(theta, *lengths, long=self.use_long_factor)
        return self.scaling.rope(self.turned, theta, self.max_position_embeddings)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if (heads := self.num_attention_heads) % self.kv_heads:
            raise ValueError(f"num_key_value_heads must divide the {heads} attention heads")
        if self.head_size % 2 or not 0 < self.head_size <= 4096:
            raise ValueError(f"head_dim must be even and from 2 to 4096, not {self.head_size}")
        if (share := self.scaling.partial_rotary_factor) and int(
            share * self.head_size
        ) != self.turned:
            raise ValueError(f"partial_rotary_factor must be 1 in this family, not {share}")
        if not 0 < 2 * len(self.rope.frequencies) == self.turned:
            raise ValueError("rope_parameters must have a frequency for each pair that rope turns")
        return self
