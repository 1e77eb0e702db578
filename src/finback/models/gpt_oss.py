"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases.

Its files stack a layer's experts; formats/fused.py takes those apart.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from finback.files.documents import Count, Positive
from finback.graph.builder import Builder
from finback.graph.ops import Clamp, Routing, Value
from finback.models.llama import HeadSize, Llama
from finback.models.rope import RopeParameters, Theta

_YARN = RopeParameters(
    rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False
)


class GptOss(Llama):
    head_dim: HeadSize | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    rope_theta: Theta = 1.5e5
    rope_parameters: RopeParameters | None = _YARN
    sliding_window: Count = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] = Field(default=[])
    num_local_experts: int = Field(gt=0, le=4096)
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def attention(self, g: Builder, index: int, name: str, x: Value) -> Value:
        q, k, v = self.qkv(g, name, x)
        window, sinks = self.window(index), f"{name}.sinks"
        heads = g.attention(name, q, k, v, self.head_size, self.rope, window=window, sinks=sinks)
        return g.linear(f"{name}.o_proj", heads, x.width, bias=self.attention_bias)

    def feed_forward(self, g: Builder, index: int, name: str, x: Value) -> Value:
        # The softmax of the chosen scores is that of all scores, normalised over the chosen.
        counts = self.num_local_experts, self.num_experts_per_tok, 1, 1
        return g.experts(
            name,
            x,
            Routing(*counts, gain=1.0, normalize=True, softmax=True),
            self.intermediate_size,
            router=f"{name}.router",
            modules=lambda i: [f"{name}.experts.{i}.{p}_proj" for p in ("gate", "up", "down")],
            biased=True,
            clamp=Clamp(self.swiglu_limit, self.swiglu_alpha),
        )

    def layer_window(self, index: int) -> int | None:
        listed = self.layer_types[index : index + 1]
        slides = listed == ["sliding_attention"] if listed else index % 2 == 0
        return self.sliding_window if slides else None

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > (experts := self.num_local_experts):
            raise ValueError(f"num_experts_per_tok must be at most the {experts} experts")
        return self
