"""gpt-oss: attention sinks, a sliding window in every other layer, and MoE experts with biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from finback.errors import InputError
from finback.files.documents import Count, Positive
from finback.formats.base import TokenizerFiles, Weight
from finback.formats.gguf.container import Header
from finback.formats.gguf.model import GgufModel
from finback.formats.gguf.vocabulary import PRE_TOKENIZERS, read_tokenizer
from finback.formats.scaled import ScaledWeight
from finback.formats.tensor_file import StoredTensor
from finback.formats.views import GatheredRows, Transposed, wrong_shape
from finback.graph.builder import Builder
from finback.graph.ops import Clamp, Routing, Value
from finback.models import gguf
from finback.models.llama import HeadSize, Llama
from finback.models.rope import RopeParameters, Theta
from finback.quant.small_floats import MXFP4

_YARN = RopeParameters(
    rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False
)


class GptOss(Llama):
    model_types = ("gpt_oss",)
    gguf_architectures = ("gpt-oss", "gptoss")  # the second is Ollama's
    gguf_permutes_qk = False
    gguf_keys: ClassVar = Llama.gguf_keys | {
        "sliding_window": "attention.sliding_window",
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
    }
    gguf_names: ClassVar = Llama.gguf_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        # Ollama's names.
        "attn_sinks": "self_attn.sinks",
        "attn_out": "self_attn.o_proj",
    }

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
        # A softmax over the top-k scores equals a softmax over all, renormalised over the top k.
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

    def sanitize(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Splits each layer's stacked `gate_up_proj` and `down_proj` into one weight per expert."""
        found, hidden, inner = super().sanitize(weights), self.hidden_size, self.intermediate_size
        for name in weights:
            if name.endswith(".experts.gate_up_proj_bias"):
                experts = name.rpartition(".")[0]
                found |= self._unstack(found, experts, ("gate", "up"), inner, hidden)
                found |= self._unstack(found, experts, ("down",), hidden, inner)
        return found

    def _unstack(
        self,
        weights: dict[str, Weight],
        experts: str,
        parts: tuple[str, ...],
        out: int,
        inputs: int,
    ) -> dict[str, Weight]:
        """Splits one stacked projection into a matrix and a bias for each expert.

        The stack is removed from `weights`. Each matrix has the shape [out, inputs]. `parts` names
        the projections in the stack, whose rows alternate. A float stack holds each matrix
        transposed. An MXFP4 stack does not, and is two tensors, `_blocks` and `_scales`.
        """
        stack, step = f"{experts}.{'_'.join(parts)}_proj", len(parts)
        rows, blocks = step * out, -(-inputs // MXFP4.block)

        def pop(suffix: str, *shape: int) -> list[StoredTensor]:
            tensor, shape = weights.pop(stack + suffix, None), (self.num_local_experts, *shape)
            if not isinstance(tensor, StoredTensor) or tensor.shape != shape:
                raise wrong_shape(stack + suffix, tensor.shape if tensor else None, shape)
            return tensor.unstack()

        if is_mxfp4 := f"{stack}_blocks" in weights:
            codes = pop("_blocks", rows, blocks, MXFP4.block // 2)
            scales = pop("_scales", rows, blocks)
        else:
            floats = pop("", inputs, rows)
        biases, views = pop("_bias", rows), dict[str, Weight]()
        for first, part in enumerate(parts):
            own = np.array([first])
            for index, bias in enumerate(biases):
                module = f"{experts}.{index}.{part}_proj"
                views[f"{module}.bias"] = GatheredRows(bias, step, own)
                views[f"{module}.weight"] = (
                    _mxfp4_rows(codes[index], scales[index], first, step)
                    if is_mxfp4
                    else GatheredRows(Transposed(floats[index]), step, own)
                )
        return views

    def quantized_name(self, weight: str) -> str | None:
        return None if weight.endswith("mlp.router.weight") else weight

    @classmethod
    def config_from_gguf(cls, file: GgufModel) -> dict[str, Any]:
        # Ollama's files do not name the scaling, and early files omit that it is not truncated.
        scaling = gguf.rope_scaling(file, default_type="yarn") or {"rope_type": "default"}
        defaults = {"truncate": False} if scaling["rope_type"] == "yarn" else {}
        has_bias = any(f"blk.0.{name}.bias" in file.tensors for name in ("attn_output", "attn_out"))
        own = {"rope_scaling": defaults | scaling, "attention_bias": has_bias}
        return super().config_from_gguf(file) | own

    def weights_from_gguf(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        # Ollama's first release of gpt-oss left the gate and up rows interleaved.
        is_ollamas = "blk.0.attn_out.weight" in tensors
        experts = gguf.unstack_experts(tensors, self.num_local_experts, interleaved=is_ollamas)
        return super().weights_from_gguf(experts)

    @classmethod
    def tokenizer_from_gguf(cls, header: Header) -> TokenizerFiles:
        # Ollama's files do not name their pre-tokenizer.
        return read_tokenizer(header, {"default": PRE_TOKENIZERS["gpt-4o"]})

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > (experts := self.num_local_experts):
            raise ValueError(f"num_experts_per_tok must be at most the {experts} experts")
        return self


def _mxfp4_rows(codes: StoredTensor, scales: StoredTensor, first: int, step: int) -> ScaledWeight:
    """Selects the rows first, first + step, ... of one expert's MXFP4 matrix."""
    if codes.dtype != "U8" or scales.dtype not in ("U8", "F8_E8M0"):
        raise InputError(f"{codes.path}: {codes.name} and its scales must be U8. Fetch it again.")
    rows, blocks = scales.shape

    def select(tensor: StoredTensor, width: int) -> StoredTensor:
        # With `step` rows joined end to end, the wanted rows are a range of columns.
        return replace(tensor, shape=(rows // step, step * width)).columns(first * width, width)

    return ScaledWeight(select(codes, blocks * codes.shape[2]), select(scales, blocks), MXFP4)
