"""Tiny random checkpoints, saved by transformers: awkward sizes, biases, large weights."""

import json
import shutil
from dataclasses import replace

import numpy as np

from finback.hub import dummy
from finback.hub.catalog import Markers
from finback.quant.encoding import to_floats
from finback.quant.quantize import convert, search
from finback.quant.rtn import rtn

TOKENS = 500  # the output layers have more rows than this
MARKERS = Markers(bos=496, eos=493, user=494, assistant=495, think=498, end_think=499)

_COMMON = {
    "vocab_size": 523,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": MARKERS.bos,
    "eos_token_id": MARKERS.eos,
}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 50000.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}

CONFIGS = {
    "qwen2": ("qwen2", {"hidden_size": 96, "sliding_window": 16, "use_sliding_window": False}),
    "qwen2-0.5b": (
        "qwen2",
        {"hidden_size": 896, "num_attention_heads": 14, "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", {"head_dim": 48, "rope_parameters": {"rope_type": "yarn", **_SCALED}}),
    "llama": ("llama", {"rope_parameters": _LLAMA3, "rms_norm_eps": 1e-2}),
    "smollm3": (
        "smollm3",
        {
            "hidden_size": 96,
            "num_hidden_layers": 3,
            "no_rope_layers": [0, 1, 0],
            "pad_token_id": None,
        },
    ),
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
        },
    ),
}
# Whole blocks, plain rope and no padding rows, to compare with tools that need them.
EVEN = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "vocab_size": TOKENS}
_ALL = CONFIGS | {f"{kind}-even": (kind, EVEN) for kind in ("qwen2", "qwen3", "llama")}
_ALL["smollm3-even"] = ("smollm3", EVEN | {"no_rope_layers": [1, 0], "pad_token_id": None})
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ALL["qwen3-moe-even"] = ("qwen3_moe", EVEN | _EXPERTS | {"norm_topk_prob": True})
_ALL["qwen3-moe"] = (
    "qwen3_moe",
    _EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
)
_ALL["qwen3-wide"] = ("qwen3", EVEN | {"num_attention_heads": 8})  # with 2 KV heads, for 4 ranks


def save(name, folder, **more):
    import torch
    import transformers

    kind, changes = _ALL[name]
    config = transformers.AutoConfig.for_model(kind, **(_COMMON | changes | more))
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for tensor, weight in model.named_parameters():
        deviation = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        torch.nn.init.normal_(weight, mean="norm" in tensor, std=deviation)
    model.save_pretrained(folder)
    write_tokenizer(folder, dummy.byte_tokenizer(MARKERS, TOKENS))
    return folder


def write_tokenizer(folder, definition, template=dummy.TEMPLATE):
    def as_object(content):
        return {"__type": "AddedToken", "content": content, "lstrip": False, "normalized": True}

    (folder / "tokenizer.json").write_text(definition, encoding="utf-8")
    config = {"bos_token": as_object(dummy.BOS), "eos_token": as_object(dummy.EOS)}
    config |= {"unk_token": None, "add_bos_token": True, "tokenizer_class": "LlamaTokenizerFast"}
    write_json(folder / "tokenizer_config.json", config | {"chat_template": template})


def copy(source, target):
    return shutil.copytree(source, target)


def write_json(path, document):
    path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def edit_weights(folder, edit):
    from safetensors.numpy import load_file, save_file

    tensors = {name: t.copy() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rtn16(weights, encoding):
    """With the scales in fp16, as a runner holds them."""
    blocks = rtn(weights, encoding)
    return replace(blocks, scales=blocks.scales.astype(np.float16).astype(np.float32))


def rounded(source, graph, target, quantize=search):
    """A copy whose fp32 weights have the values that the graph's encodings give them."""

    def round_all(tensors):
        for name, encoding in {p.name: p.encoding for n in graph.nodes for p in n.params}.items():
            tensors[name] = np.ascontiguousarray(
                to_floats(convert(tensors[name], encoding, quantize))
            )

    edit_weights(copy(source, target), round_all)
    return target


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 490, count).tolist()
