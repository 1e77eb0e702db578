"""Tiny DeepSeek-V3 checkpoints: saved by transformers, and quantised by torch's own types."""

import json

from finback.hub import dummy
from support import tiny

_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 32}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 10000.0}
# Past 128 where FP8's edge blocks matter, and in whole blocks of 32 where MXFP4 needs them.
SHAPES = {
    "vocab_size": 523,
    "hidden_size": 160,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 12,
    "v_head_dim": 40,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "max_position_embeddings": 1280,
    "rope_parameters": _YARN,
    "bos_token_id": tiny.MARKERS.bos,
    "eos_token_id": tiny.MARKERS.eos,
}
# Every cut among eight ranks falls on a block of 32.
SPLITTABLE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
SPLITTABLE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "n_routed_experts": 16}
SPLITTABLE |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
VARIANTS = {
    "plain": {},
    "awkward": {
        "hidden_size": 72,
        "moe_intermediate_size": 52,
        "kv_lora_rank": 42,
        "q_lora_rank": None,
        "num_attention_heads": 34,
        "num_key_value_heads": 34,
        "n_shared_experts": 2,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "rms_norm_eps": 1e-2,
        "rope_parameters": _YARN | {"mscale": 0.7},
    },
}
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
FP8_ROWS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}


def new_model(**changes):
    """The model and its MTP layer, as transformers has them."""
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    config = transformers.AutoConfig.for_model("deepseek_v3", **(SHAPES | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    mtp = MtpModel(model, 1)
    torch.manual_seed(0)
    for name, weight in (model.state_dict() | mtp.layers.state_dict()).items():
        deviation = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        torch.nn.init.normal_(weight, mean="norm" in name, std=deviation)
    return model, mtp


def save(folder, **changes):
    return write(folder, *new_model(**changes))


def write(folder, model, mtp):
    """transformers does not save the MTP layer, so that is written here, as it is published."""
    own = {
        "embed_tokens.weight": mtp.embed_tokens.weight,
        "shared_head.head.weight": mtp.shared_head.weight,
    }
    for name, weight in mtp.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if not name.startswith("mlp.experts."):
            own[name] = weight
            continue
        parts = ["down"] if "down" in name else ["gate", "up"]
        for index, expert in enumerate(weight):
            names = (f"mlp.experts.{index}.{part}_proj.weight" for part in parts)
            own.update(zip(names, expert.chunk(len(parts)), strict=True))
    layer = f"model.layers.{model.config.num_hidden_layers}"
    model.save_pretrained(folder)
    added = {f"{layer}.{name}": weight.detach().numpy() for name, weight in own.items()}
    tiny.edit_weights(folder, lambda tensors: tensors.update(added))
    tiny.write_tokenizer(folder, dummy.byte_tokenizer(tiny.MARKERS, tiny.TOKENS))
    return folder


def quantize(source, folder, form, block=128):
    """Writes `folder`, with its scales in a shard of their own, and returns it with a second that
    holds the same values in fp32. `form` is fp8 or one of Quark's: excluded, override, global."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(source / "model.safetensors")
    codes, scales = dict(tensors), {}
    for name, weight in tensors.items():
        attends = "self_attn" in name
        if "_proj" not in name or "eh_proj" in name or (attends and form == "excluded"):
            continue
        if form == "fp8":
            codes[name], scales[f"{name}_scale_inv"], tensors[name] = _fp8(weight, block, block)
        elif attends and form == "override":
            codes[name], scale, tensors[name] = _fp8(weight, 1, weight.shape[1])
            scales[f"{name}_scale"] = scale[:, 0].contiguous()
        else:
            codes[name], scales[f"{name}_scale"], tensors[name] = _mxfp4(weight)

    exact = tiny.copy(source, folder.with_name(f"{folder.name}-exact"))
    save_file(tensors, exact / "model.safetensors", {"format": "pt"})
    (tiny.copy(source, folder) / "model.safetensors").unlink()
    shards = {"model-1.safetensors": codes, "model-2.safetensors": scales}
    for file, contents in shards.items():
        save_file(contents, folder / file)
    index = {"weight_map": {name: file for file, names in shards.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    tiny.edit_json(folder / "config.json", quantization_config=settings(form, block))
    return folder, exact


def settings(form, block=128):
    if form == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": MXFP4},
        "layer_quant_config": {"*self_attn*": {"weight": FP8_ROWS}} if form == "override" else {},
        "exclude": ["lm_head", *["re:.*self_attn.*"] * (form == "excluded")],
    }


def _fp8(weight, height, width):
    import torch

    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks / 448
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _mxfp4(weight):
    import torch

    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks = weight.reshape(len(weight), -1, 32)
    exponents = blocks.abs().amax(2, keepdim=True).log2().floor() - 2
    nearest = ((blocks / 2**exponents).abs()[..., None] - levels).abs().argmin(-1)
    values = levels[nearest] * blocks.sign() * 2**exponents
    codes = (nearest + 8 * (blocks < 0)).reshape(weight.shape).to(torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return packed, (exponents[..., 0] + 127).to(torch.uint8), values.reshape(weight.shape)
