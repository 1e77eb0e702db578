"""From a GGUF file's keys to the config.json that transformers would have."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from finback.errors import InputError
from finback.formats.gguf.container import Header, Strings, TensorInfo
from finback.quant.encoding import Floats

T = TypeVar("T")
Config = dict[str, Any]

_COMMON = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
_YARN = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
}
_LATENT = _EXPERTS | {
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "n_shared_experts": "expert_shared_count",
    "n_routed_experts": "expert_count",
}
_WINDOW = {"sliding_window": "attention.sliding_window"}
_LONGROPE = {f"{own}_factor": f"rope_factors_{own}.weight" for own in ("short", "long")}
_SOFTMAX, _SIGMOID = 1, 2


class Keys:
    """A header's keys, each checked for its type as it is read."""

    def __init__(self, header: Header, prefix: str = "") -> None:
        self.origin, self._keys, self._prefix = header.origin, header.keys, prefix

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key must be there."""
        value = self._keys.get(self._prefix + name, default)
        if not isinstance(value, kind):
            fault = "is missing" if value is None else "has the wrong type"
            raise InputError(
                f"{self.origin}: the key {self._prefix}{name} {fault}. Fetch it again."
            )
        return value

    def renamed(self, names: Mapping[str, str]) -> Config:
        """Those that are there, as plain data, for a family's config to check."""
        found = {ours: self._keys.get(self._prefix + theirs) for ours, theirs in names.items()}
        return {name: _plain(value) for name, value in found.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value[:4096].astype(int).tolist() if value.dtype.kind in "biu" else "an array"
    return value if isinstance(value, int | float | str) else "an array"


Tensors = Mapping[str, TensorInfo]


def _dense(keys: Keys, tensors: Tensors) -> Config:
    if keys.get("expert_count", int, 0):
        raise _unlike_its_family(keys, "experts")
    return _attention(keys, tensors)


def _qwen3_moe(keys: Keys, tensors: Tensors) -> Config:
    """llama.cpp normalises the chosen experts' weights, and has no key for that."""
    return (
        _attention(keys, tensors)
        | keys.renamed(_EXPERTS | {"num_experts": "expert_count"})
        | {"norm_topk_prob": True}
    )


def _phi3(keys: Keys, tensors: Tensors) -> Config:
    size = _head_size(keys)
    turned = keys.get("rope.dimension_count", int, size)
    # Half a column more, so that rounding down gives the count again.
    share = min(1.0, (turned + 0.5) / max(size, 1))
    return {"head_dim": size, "partial_rotary_factor": share} | keys.renamed(
        _WINDOW | {"original_max_position_embeddings": "rope.scaling.original_context_length"}
    )


def _gpt_oss(keys: Keys, tensors: Tensors) -> Config:
    """Its early files have no key to say that YaRN is not truncated."""
    scaling = _scaling(keys) or {"rope_type": "default"}
    unsaid = {"truncate": False} if scaling["rope_type"] == "yarn" else {}
    own = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
    return (
        _attention(keys, tensors) | keys.renamed(_WINDOW | own) | {"rope_scaling": unsaid | scaling}
    )


def _head_size(keys: Keys) -> int:
    usual = keys.get("embedding_length", int) // max(1, keys.get("attention.head_count", int))
    return keys.get("attention.key_length", int, usual)


def _attention(keys: Keys, tensors: Tensors) -> Config:
    if keys.get("rope.dimension_count", int, size := _head_size(keys)) != size:
        raise _unlike_its_family(keys, "partial rope")
    return {
        "head_dim": size,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    } | keys.renamed({"no_rope_layers": "attention.rope_pattern"})


def _unlike_its_family(keys: Keys, feature: str) -> InputError:
    return InputError(
        f"{keys.origin} has {feature}, which its architecture does not have here. "
        "`finback models list` shows some models that run."
    )


def _deepseek(keys: Keys, tensors: Tensors) -> Config:
    def length(part: str) -> int:
        """The newer layout has the latent's lengths under the plain keys."""
        older = keys.get(f"attention.{part}_length", int, 0)
        return keys.get(f"attention.{part}_length_mla", int, older)

    is_r1 = keys.get("expert_count", int, 0) == 256  # whose early files do not count its groups
    # GLM-4.7-Flash's files do not name the function, but only a sigmoid has these biases.
    is_swayed = any(name.endswith("exp_probs_b.bias") for name in tensors)
    gating = keys.get("expert_gating_func", int, _SIGMOID if is_swayed else _SOFTMAX)
    return keys.renamed(_LATENT) | {
        "num_hidden_layers": keys.get("block_count", int)
        - keys.get("nextn_predict_layers", int, 0),
        "num_key_value_heads": keys.get("attention.head_count", int),
        "qk_nope_head_dim": length("key") - keys.get("rope.dimension_count", int),
        "v_head_dim": length("value"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_group": keys.get("expert_group_count", int, 8 if is_r1 else 1),
        "topk_group": keys.get("expert_group_used_count", int, 4 if is_r1 else 1),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "scoring_func": "sigmoid" if gating == _SIGMOID else "softmax",
    }


# By general.architecture: the model_type, and what its config has beyond the common keys.
ARCHITECTURES: dict[str, tuple[str, Callable[[Keys, Tensors], Config]]] = {
    "llama": ("llama", _dense),
    "qwen2": ("qwen2", _dense),
    "qwen3": ("qwen3", _dense),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "smollm3": ("smollm3", _dense),
    "deepseek2": ("deepseek_v3", _deepseek),
    "phi3": ("phi3", _phi3),
    "gpt-oss": ("gpt_oss", _gpt_oss),
}


def read_config(header: Header, tensors: Tensors, vector: Callable[[str], Floats]) -> Config:
    """`vector` reads a small tensor."""
    if (name := Keys(header).get("general.architecture", str)) not in ARCHITECTURES:
        raise InputError(
            f"{header.origin} has the architecture {name!r:.60}, but this version runs only "
            f"{', '.join(ARCHITECTURES)}. `finback models list` shows some models."
        )
    if "token_embd.weight" not in tensors:
        raise InputError(f"{header.origin} has no token_embd.weight, so it is not a whole model.")
    keys, (model_type, own) = Keys(header, f"{name}."), ARCHITECTURES[name]
    config = (
        {"model_type": model_type, "rope_theta": 1e4} | keys.renamed(_COMMON) | own(keys, tensors)
    )
    config["vocab_size"] = tensors["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if factors := {
        own: vector(name).tolist() for own, name in _LONGROPE.items() if name in tensors
    }:
        gain = keys.renamed({"attention_factor": "rope.scaling.attn_factor"})
        return config | {"rope_scaling": {"rope_type": "longrope", **factors, **gain}}
    if "rope_freqs.weight" not in tensors:
        return {"rope_scaling": _with_deepseeks_gain(_scaling(keys), header)} | config
    divisors, theta = vector("rope_freqs.weight"), keys.get("rope.freq_base", float, 1e4)
    with np.errstate(all="ignore"):
        frequencies = theta ** -(np.arange(len(divisors)) / len(divisors)) / divisors
    return config | {"rope_scaling": {"rope_type": "explicit", "frequencies": frequencies.tolist()}}


def _with_deepseeks_gain(scaling: Config | None, header: Header) -> Config | None:
    """The config of R1-0528-Qwen3-8B has an attn_factor that exactly cancels YaRN's gain. Its early
    GGUF files, Ollama's among them, have lost that. Qwen's own models do want the gain."""
    if (
        not scaling
        or scaling["rope_type"] != "yarn"
        or (scaling["factor"], scaling.get("original_max_position_embeddings")) != (4, 32768)
        or header.keys["general.architecture"] != "qwen3"
    ):
        return scaling
    tokens = Keys(header).get("tokenizer.ggml.tokens", Strings)
    is_deepseeks = "<｜Assistant｜>" in tokens.decode()
    says_gain = "qwen3.rope.scaling.yarn_attn_factor" in header.keys
    return scaling | {"attention_factor": 1.0} if is_deepseeks and not says_gain else scaling


def _scaling(keys: Keys) -> Config | None:
    kind, factor = (
        keys.get("rope.scaling.type", str, "linear"),
        keys.get("rope.scaling.factor", float, 0.0),
    )
    if kind == "none" or not factor:
        return None
    scaling: Config = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    # One key stands for both: YaRN's whole gain, which is above 1, and a factor that lowers it.
    gain = keys.get("rope.scaling.yarn_attn_factor", float, 1.0)
    scaling["attention_factor" if gain > 1 else "attn_factor"] = gain
    if weight := 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        scaling |= {"mscale": weight, "mscale_all_dim": weight}
    return scaling | keys.renamed(_YARN)
