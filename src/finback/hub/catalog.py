"""The models that have short names, with the shapes that `--load-format dummy` runs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Markers:
    """Token ids."""

    bos: int
    eos: int
    user: int
    assistant: int
    think: int
    end_think: int


@dataclass(frozen=True)
class Entry:
    repo: str
    config: dict[str, Any]
    markers: Markers = Markers(1, 2, 3, 4, 5, 6)


def _dense(
    kind: str,
    layers: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    mlp: int,
    vocab: int,
    **more: Any,
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
        **more,
    }


_QWEN2 = Markers(151646, 151643, 151644, 151645, 151648, 151649)
_QWEN3 = Markers(151643, 151645, 151669, 151670, 151667, 151668)
_R1 = Markers(0, 1, 128803, 128804, 128798, 128799)
_LLAMA = Markers(128000, 128001, 128011, 128012, 128013, 128014)

_LARGE_QWEN2: dict[str, Any] = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_YARN: dict[str, Any] = {
    "rope_theta": 1e6,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32768,
        "attn_factor": 0.8782488562869419,
    },
}
_LLAMA3: dict[str, Any] = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_SMOL: dict[str, Any] = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
_QWEN3_MOE: dict[str, Any] = {
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_SMOL3: dict[str, Any] = {"rope_theta": 5e6, "max_position_embeddings": 65536}
_V3: dict[str, Any] = _dense("deepseek_v3", 61, 7168, 128, 128, 18432, 129280) | {
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_DISTILL = "deepseek-ai/DeepSeek-R1-Distill-"

CATALOG = {
    "r1-1.5b": Entry(
        _DISTILL + "Qwen-1.5B", _dense("qwen2", 28, 1536, 12, 2, 8960, 151936), _QWEN2
    ),
    "r1-7b": Entry(_DISTILL + "Qwen-7B", _dense("qwen2", 28, 3584, 28, 4, 18944, 152064), _QWEN2),
    "r1-8b": Entry(
        _DISTILL + "Llama-8B", _dense("llama", 32, 4096, 32, 8, 14336, 128256, **_LLAMA3), _LLAMA
    ),
    "r1-14b": Entry(
        _DISTILL + "Qwen-14B",
        _dense("qwen2", 48, 5120, 40, 8, 13824, 152064, **_LARGE_QWEN2),
        _QWEN2,
    ),
    "r1-32b": Entry(
        _DISTILL + "Qwen-32B",
        _dense("qwen2", 64, 5120, 40, 8, 27648, 152064, **_LARGE_QWEN2),
        _QWEN2,
    ),
    "r1-70b": Entry(
        _DISTILL + "Llama-70B", _dense("llama", 80, 8192, 64, 8, 28672, 128256, **_LLAMA3), _LLAMA
    ),
    "r1-0528-8b": Entry(
        "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
        _dense("qwen3", 36, 4096, 32, 8, 12288, 151936, **_YARN),
        _QWEN3,
    ),
    "r1-0528": Entry("deepseek-ai/DeepSeek-R1-0528", _V3, _R1),
    "r1-1776": Entry("perplexity-ai/r1-1776", _V3, _R1),
    "qwen3-30b-a3b": Entry(
        "Qwen/Qwen3-30B-A3B",
        _dense("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, moe_intermediate_size=768, **_QWEN3_MOE),
    ),
    "qwen3-235b-a22b": Entry(
        "Qwen/Qwen3-235B-A22B",
        _dense(
            "qwen3_moe", 94, 4096, 64, 4, 12288, 151936, moe_intermediate_size=1536, **_QWEN3_MOE
        ),
    ),
    "smollm3-3b": Entry(
        "HuggingFaceTB/SmolLM3-3B", _dense("smollm3", 36, 2048, 16, 4, 11008, 128256, **_SMOL3)
    ),
    "smollm2-135m": Entry(
        "HuggingFaceTB/SmolLM2-135M-Instruct", _dense("llama", 30, 576, 9, 3, 1536, 49152, **_SMOL)
    ),
    "smollm2-360m": Entry(
        "HuggingFaceTB/SmolLM2-360M-Instruct", _dense("llama", 32, 960, 15, 5, 2560, 49152, **_SMOL)
    ),
}
