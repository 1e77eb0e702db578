"""Phi-3 and Phi-4: Llama with LongRoPE, which may turn only a part of each head.

Their files fuse the projections; formats/fused.py takes those apart.
"""

from typing import Any, Literal

from pydantic import Field, field_validator

from finback.files.documents import Count, Positive
from finback.models.llama import Llama
from finback.models.rope import Share


class Phi3(Llama):
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Share = 1.0
    sliding_window: int | None = Field(default=None, ge=0)
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def layer_window(self, index: int) -> int | None:
        return self.sliding_window

    @property
    def turned(self) -> int:
        share = self.scaling.partial_rotary_factor or self.partial_rotary_factor
        return int(self.head_size * share)

    @field_validator("rope_scaling", "rope_parameters", mode="before")
    @classmethod
    def _with_todays_name(cls, rope: Any) -> Any:
        """The first configs call LongRoPE "su" or "yarn"."""
        if isinstance(rope, dict) and "long_factor" in rope and rope.get("type") in ("su", "yarn"):
            return rope | {"type": "longrope"}
        return rope
