"""A model's shapes and its defaults for sampling."""

import logging
from dataclasses import dataclass
from typing import Any

from finback.checkpoint.deepseek import DeepSeek, read_deepseek
from finback.checkpoint.fields import Fields
from finback.checkpoint.rope import MOST_HEAD_SIZE, Rope, read_rope
from finback.checkpoint.schemes import Scheme, read_scheme
from finback.errors import InputError
from finback.params import SamplingParams

log = logging.getLogger(__name__)

ARCHITECTURES = ("llama", "qwen2", "qwen3", "smollm3", "deepseek_v3")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int  # rows of the output layer, which may be more than the tokenizer's tokens
    context: int
    layers: int
    kv_heads: int
    head_size: int
    # The rest is unknown, and not needed, for an ONNX graph that runs as it is.
    hidden_size: int = 0
    mlp_size: int = 0
    heads: int = 0
    norm_epsilon: float = 0.0
    rope: Rope = Rope(())
    no_rope_layers: frozenset[int] = frozenset()  # their indices
    tied_embeddings: bool = False
    biased: frozenset[str] = frozenset()  # the projections that have a bias, such as "q_proj"
    head_norms: bool = False  # whether queries and keys are normalised head by head
    deepseek: DeepSeek | None = None
    scheme: Scheme | None = None  # if the weights are stored quantised


@dataclass(frozen=True)
class GenerationConfig:
    sampling: SamplingParams  # only what the files set
    stop_tokens: frozenset[int]
    max_length: int | None = None  # the default context, where it is less than the model has


def read_config(config: Fields) -> ModelConfig:
    architecture = config.need("model_type", str)
    _refuse_unsupported(config, architecture)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    layers = config.count("num_hidden_layers", most=_MOST_LAYERS)
    deepseek = read_deepseek(config) if architecture == "deepseek_v3" else None
    if deepseek:
        head_size = deepseek.latent.rotary_size
    else:
        usual = 128 if architecture == "qwen3" else hidden // heads
        head_size = config.count("head_dim", usual, most=MOST_HEAD_SIZE)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
    if head_size % 2:
        raise config.error("head_dim", f"must be even, not {head_size}")
    context = config.count("max_position_embeddings", 2048 if architecture == "llama" else 32768)
    smollm3 = architecture == "smollm3"
    return ModelConfig(
        architecture=architecture,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=_within_window(config, layers, context),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_size, context, theta=2e6 if smollm3 else 1e4),
        no_rope_layers=_no_rope_layers(config, layers) if smollm3 else frozenset(),
        tied_embeddings=config.get("tie_word_embeddings", bool, smollm3),
        biased=_biased(config, architecture),
        head_norms=architecture == "qwen3",
        deepseek=deepseek,
        scheme=read_scheme(config),
    )


def read_generation(generation: Fields, config: Fields) -> GenerationConfig:
    chosen: dict[str, Any] = {key: generation.data.get(key) for key in _SAMPLING_KEYS}
    do_sample = generation.get("do_sample", bool, None)
    if do_sample is False or (do_sample and chosen["temperature"] is None):
        chosen["temperature"] = float(do_sample)
    try:
        sampling = SamplingParams(**chosen)
    except InputError as error:
        raise InputError(f"{generation.file}: {error}") from None
    stops = generation.token_ids("eos_token_id") or config.token_ids("eos_token_id")
    return GenerationConfig(sampling, frozenset(stops))


def _refuse_unsupported(config: Fields, architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise config.error(
            "model_type",
            f"is {architecture!r}, but this version runs only {', '.join(ARCHITECTURES)} models. "
            "`finback models list` shows some",
        )
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.error("hidden_act", f"is {activation!r}, but only silu is supported")
    for key in ("use_mrope", "rope_interleaved"):
        if config.get(key, bool, False):
            raise config.error(key, "is not supported")


def _biased(config: Fields, architecture: str) -> frozenset[str]:
    if architecture == "qwen2":
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = config.get("attention_bias", bool, False)
    mlp = architecture in ("llama", "smollm3") and config.get("mlp_bias", bool, False)
    names = ("q", "k", "v", "o") * attention + ("gate", "up", "down") * mlp
    return frozenset(f"{name}_proj" for name in names)


def _no_rope_layers(config: Fields, layers: int) -> frozenset[int]:
    """Despite the key's name, a 1 in its list marks a layer that has rope."""
    flags = config.get("no_rope_layers", list, None)
    if flags is None:
        interval = config.count("no_rope_layer_interval", 4)
        return frozenset(range(interval - 1, layers, interval))
    if len(flags) < layers or any(flag not in (0, 1) for flag in flags):
        raise config.error("no_rope_layers", f"must hold a 0 or a 1 for each of {layers} layers")
    return frozenset(index for index in range(layers) if not flags[index])


def _within_window(config: Fields, layers: int, context: int) -> int:
    """Within its window, sliding attention is full attention; so the context ends there."""
    if not config.get("use_sliding_window", bool, False):
        return context
    window = config.count("sliding_window", context)
    if kinds := config.get("layer_types", list, None):
        some_slide = "sliding_attention" in kinds
    elif config.data["model_type"] == "smollm3":
        some_slide = bool(_no_rope_layers(config, layers))
    else:
        some_slide = config.get("max_window_layers", int, 28) < layers
    if some_slide and window < context:
        log.warning("The model uses sliding attention, so its context is held to %d.", window)
        return window
    return context
