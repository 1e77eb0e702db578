"""Writes a slice of an MoE model as a GGUF file of random weights, for llama.cpp."""

import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from finback.graph.ops import Experts
from finback.models.deepseek_v3 import DeepSeekV3
from finback.models.llama import Llama

ARCHITECTURES = {"deepseek_v3": "deepseek2", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


def write_gguf(config: Llama, file: Path, matrices: Type, experts: Type) -> None:
    """Writes the GGUF file. Every matrix but the routers has one of the two types, so the file is
    smaller than llama.cpp's own quantiser would make it."""
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, architecture, use_temp_file=True)
    for key, value in _settings(config).items():
        getattr(writer, f"add_{key}")(value)
    noise = np.random.default_rng(0).normal(0, 0.02, 32 * 100_003).astype(np.float32)
    blocks = {kind: gguf.quantize(noise, kind) for kind in (matrices, experts)}
    for name, shape in _shapes(config, architecture).items():
        if len(shape) == 1 or "gate_inp" in name or name.endswith("bias"):
            writer.add_tensor(name, np.resize(noise + np.float32("norm" in name), shape))
        else:
            kind = experts if "_exps" in name else matrices
            size = gguf.quant_shape_to_byte_shape(shape, kind)
            data = np.resize(blocks[kind], math.prod(size)).reshape(size)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _shapes(config: Llama, architecture: str) -> dict[str, tuple[int, ...]]:
    """Returns the GGUF tensor shapes. Experts are stacked and MLA is absorbed, which is llama.cpp's
    fastest layout."""
    kind = gguf.MODEL_ARCH[architecture.upper().replace("-", "_")]
    names, found = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, shape in config.graph().shapes.items():
        if ".experts." in name:
            layer, _, own = name.partition(".experts.")
            expert, _, part = own.partition(".")
            name, shape = f"{layer}.experts.{part}", (int(expert) + 1, *shape)
        name = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if "kv_b" in theirs:
            heads, latent = config.num_attention_heads, config.latent
            found[theirs.replace("kv_b", "k_b")] = (heads, latent.rank, latent.nope_dim)
            found[theirs.replace("kv_b", "v_b")] = (heads, latent.value_dim, latent.rank)
        else:
            found[theirs] = shape
    return found


def _settings(config: Llama) -> dict[str, object]:
    mixture = next(config.graph().of_kind(Experts))
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": 8192,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
        "layer_norm_rms_eps": config.rms_norm_eps,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.kv_heads,
        "key_length": config.head_size,
        "value_length": config.head_size,
        "expert_feed_forward_length": mixture.experts[0].up.shape[0],
        "expert_count": mixture.routing.experts,
        "expert_used_count": mixture.routing.top_k,
    }
    if window := config.window(0):
        settings["sliding_window"] = window
    return settings | (_latent_settings(config) if isinstance(config, DeepSeekV3) else {})


def _latent_settings(config: DeepSeekV3) -> dict[str, object]:
    latent, routing = config.latent, config.routing
    return {
        "head_count_kv": 1,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": latent.rank,
        "key_length": latent.rank + latent.rope_dim,
        "value_length": latent.rank,
        "key_length_mla": latent.nope_dim + latent.rope_dim,
        "value_length_mla": latent.value_dim,
        "rope_dimension_count": latent.rope_dim,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": routing.groups,
        "expert_group_used_count": routing.top_k_groups,
        "expert_weights_scale": routing.gain,
        "expert_weights_norm": routing.normalize,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
    }
