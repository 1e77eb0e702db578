"""The models that have short names, with their configs for planning and `--load-format dummy`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Markers:
    """The ids that a dummy model's tokenizer gives to its special tokens."""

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
_KIMI: dict[str, Any] = _V3 | {
    "model_type": "kimi_k2",
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "rope_theta": 5e4,
    "rope_scaling": _V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
}
_GLM: dict[str, Any] = _dense("glm4_moe_lite", 47, 2048, 20, 20, 10240, 154880) | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "num_nextn_predict_layers": 1,
    "rope_theta": 1e6,
}
_PHI3: dict[str, Any] = _dense("phi3", 32, 3072, 32, 32, 8192, 32064) | {
    "max_position_embeddings": 4096,
    "sliding_window": 2047,
}
_PHI4: dict[str, Any] = _dense("phi3", 40, 5120, 40, 10, 17920, 100352) | {
    "max_position_embeddings": 16384,
    "rope_theta": 2.5e5,
}
_PHI4_REASONING = _PHI4 | {"max_position_embeddings": 32768, "rope_theta": 5e5}
_PHI4_MINI: dict[str, Any] = _dense("phi3", 32, 3072, 24, 8, 8192, 200064) | {
    "tie_word_embeddings": True,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 48,
        "long_factor": [
            *(32.03 ** (pair / 31) for pair in range(32)),
            *(32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7),
            *(32.71, 32.93, 32.97, 33.28, 33.49, 33.5, 44.16, 47.77),
        ],
    },
}
_GPT_OSS: dict[str, Any] = _dense("gpt_oss", 24, 2880, 64, 8, 2880, 201088) | {
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}
_DISTILL = "deepseek-ai/DeepSeek-R1-Distill-"

# Encoders by the names that Ollama gives them. They run from these repositories' ONNX graphs.
ENCODERS = {
    "all-minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "nomic-embed-text": "nomic-ai/nomic-embed-text-v1.5",
}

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
    "deepseek-v3.1": Entry("deepseek-ai/DeepSeek-V3.1", _V3, _R1),
    "kimi-k2": Entry("moonshotai/Kimi-K2-Instruct", _KIMI),
    "glm-4.7-flash": Entry("zai-org/GLM-4.7-Flash", _GLM),
    "gpt-oss-20b": Entry("openai/gpt-oss-20b", _GPT_OSS),
    "gpt-oss-120b": Entry(
        "openai/gpt-oss-120b", _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128}
    ),
    "phi-3-mini": Entry("microsoft/Phi-3-mini-4k-instruct", _PHI3),
    "phi-4": Entry("microsoft/phi-4", _PHI4),
    "phi-4-reasoning": Entry("microsoft/Phi-4-reasoning", _PHI4_REASONING),
    "phi-4-reasoning-plus": Entry("microsoft/Phi-4-reasoning-plus", _PHI4_REASONING),
    "phi-4-mini": Entry("microsoft/Phi-4-mini-instruct", _PHI4_MINI),
    "phi-4-mini-reasoning": Entry("microsoft/Phi-4-mini-reasoning", _PHI4_MINI),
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
