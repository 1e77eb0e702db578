"""The conventions of llama.cpp's converter that several families share.

A family's `config_from_gguf` and `weights_from_gguf` call these helpers with its own name tables.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from finback.errors import InputError
from finback.formats.base import Weight
from finback.formats.gguf.model import GgufModel
from finback.formats.views import GatheredRows, RowRange, RowVector

_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# These tensors hold RoPE's settings, so they go into the config and not into the weights.
_DIVISORS = "rope_freqs.weight"
_LONGROPE = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}


def read_config(file: GgufModel, keys: Mapping[str, str]) -> dict[str, Any]:
    """Translates a GGUF file's metadata into config.json fields.

    `keys` maps each field to its GGUF key. The vocabulary size, tie_word_embeddings and the RoPE
    settings are always added.
    """
    if "token_embd.weight" not in file.tensors:
        raise InputError(f"{file.origin} has no token_embd.weight, so it is not a whole model.")
    if file.keys.get("expert_count", int, 0) and "expert_count" not in keys.values():
        raise InputError(
            f"{file.origin} has experts, which Finback does not support in the architecture "
            f"{file.architecture}. `finback models list` shows some models that run."
        )
    return file.keys.renamed(keys) | {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_theta": file.keys.get("rope.freq_base", float, 1e4),
        "rope_scaling": rope_scaling(file),
    }


def rope_scaling(file: GgufModel, default_type: str = "linear") -> dict[str, Any] | None:
    """Translates a GGUF file's RoPE scaling into the rope_scaling field of config.json.

    `default_type` is used if the file gives a scaling factor but no scaling type.
    """
    keys = file.keys
    if factors := {k: file.vector(v).tolist() for k, v in _LONGROPE.items() if v in file.tensors}:
        gain = keys.renamed({"attention_factor": "rope.scaling.attn_factor"})
        return {"rope_type": "longrope", **factors, **gain}
    if _DIVISORS in file.tensors:  # Llama 3.1's scaling, as one divisor for each frequency
        divisors, theta = file.vector(_DIVISORS), keys.get("rope.freq_base", float, 1e4)
        with np.errstate(all="ignore"):
            frequencies = theta ** -(np.arange(len(divisors)) / len(divisors)) / divisors
        return {"rope_type": "explicit", "frequencies": frequencies.tolist()}

    kind = keys.get("rope.scaling.type", str, default_type)
    if kind == "none" or not (factor := keys.get("rope.scaling.factor", float, 0.0)):
        return None
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    # The converter writes two fields to this one key: attention_factor, which replaces YaRN's
    # mscale and is above 1, and attn_factor, which multiplies it and is below 1.
    mscale = keys.get("rope.scaling.yarn_attn_factor", float, 1.0)
    scaling["attention_factor" if mscale > 1 else "attn_factor"] = mscale
    if weight := 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        scaling |= {"mscale": weight, "mscale_all_dim": weight}
    return scaling | keys.renamed(_YARN_KEYS)


def rename(
    tensors: Mapping[str, Weight], names: Mapping[str, str], layers: int
) -> dict[str, Weight]:
    """Gives GGUF tensors their Hugging Face names.

    Tensors whose layer index is `layers` or higher are dropped. `names` maps either a module, which
    keeps its .weight or .bias, or a whole tensor name. Names inside a layer are given without the
    prefixes `blk.N.` and `model.layers.N.`.
    """
    weights = {}
    for name, tensor in tensors.items():
        layer = re.match(r"blk\.(\d{1,4})\.", name)
        if name in (_DIVISORS, *_LONGROPE.values()) or (layer and int(layer[1]) >= layers):
            continue
        prefix, rest = (f"model.layers.{layer[1]}.", name[layer.end() :]) if layer else ("", name)
        module, dot, kind = rest.rpartition(".")
        weights[prefix + names.get(rest, names.get(module, module) + dot + kind)] = tensor
    return weights


def unstack_experts(
    tensors: Mapping[str, Weight], count: int, *, interleaved: bool = False
) -> dict[str, Weight]:
    """Splits each stack, such as `ffn_up_exps`, into one weight for each of the `count` experts.

    An expert of `ffn_gate_up_exps` holds its gate rows and then its up rows, or alternates them
    if `interleaved`.
    """
    weights = dict(tensors)
    for name, stack in tensors.items():
        match = re.fullmatch(r"(.+\.)ffn_(gate|up|down|gate_up)_exps\.(weight|bias)", name)
        if not match or len(stack.shape) != 2 or stack.shape[0] % count:
            continue  # a stack of the wrong shape is reported later, as missing experts
        del weights[name]
        parts, rows = match[2].split("_"), stack.shape[0] // count
        for index in range(count):
            is_bias = match[3] == "bias"
            expert = RowVector(stack, index) if is_bias else RowRange(stack, index * rows, rows)
            size = expert.shape[0] // len(parts)
            for place, part in enumerate(parts):
                weights[f"{match[1]}mlp.experts.{index}.{part}_proj.{match[3]}"] = (
                    GatheredRows(expert, 2, np.array([place]))
                    if interleaved and len(parts) == 2
                    else RowRange(expert, place * size, size)
                )
    return weights
