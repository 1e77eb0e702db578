"""Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and optionally partial RoPE."""

import re
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from finback.files.documents import Count, Positive
from finback.formats.base import TokenizerFiles
from finback.formats.gguf.container import Header
from finback.formats.gguf.vocabulary import read_tokenizer
from finback.models.llama import Llama
from finback.models.rope import Share


class Phi3(Llama):
    model_types = gguf_architectures = ("phi3",)
    gguf_permutes_qk = False
    gguf_keys: ClassVar = Llama.gguf_keys | {
        "sliding_window": "attention.sliding_window",
        "original_max_position_embeddings": "rope.scaling.original_context_length",
    }
    gguf_names: ClassVar = Llama.gguf_names | {"ffn_up": "mlp.gate_up_proj"}

    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Share = 1.0
    sliding_window: int | None = Field(default=None, ge=0)
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def layer_window(self, index: int) -> int | None:
        return self.sliding_window

    @property
    def rotary_dim(self) -> int:
        share = self.scaling.partial_rotary_factor or self.partial_rotary_factor
        return int(self.head_size * share)

    def quantized_name(self, weight: str) -> str:
        weight = re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", weight)
        return re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", weight)

    @classmethod
    def tokenizer_from_gguf(cls, header: Header) -> TokenizerFiles:
        # Most of Phi-3's special tokens swallow the white space after them. GGUF cannot say so.
        return read_tokenizer(header, rstrip=lambda t: t not in ("<unk>", "<s>", "<|endoftext|>"))

    @field_validator("rope_scaling", "rope_parameters", mode="before")
    @classmethod
    def _rename_longrope(cls, rope: Any) -> Any:
        """Accepts "su" and "yarn", the names that early Phi-3 configs give to LongRoPE."""
        if isinstance(rope, dict) and "long_factor" in rope and rope.get("type") in ("su", "yarn"):
            return rope | {"type": "longrope"}
        return rope
