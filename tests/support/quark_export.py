"""Run in an environment with amd-quark: SOURCE OUT writes the three published forms of MXFP4,
each beside the weights that Quark itself holds once they are frozen."""

import sys
from pathlib import Path

import torch
import transformers
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.utils.llm.model_preparation import preprocess_for_quantization
from safetensors.torch import save_file

GLOBAL = {"exclude_layers": ["lm_head", "*mlp.gate"]}
FORMS = {
    "excluded": {},
    "global": GLOBAL,
    "override": GLOBAL | {"layer_config": {"*self_attn*": "ptpc_fp8"}},
}

source, out = map(Path, sys.argv[1:])
for form, options in FORMS.items():
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get("deepseek_v3").get_config(scheme="mxfp4", **options))
    model = quantizer.freeze(quantizer.quantize_model(model))
    frozen = {n: w.detach().clone() for n, w in model.named_parameters() if n.endswith(".weight")}
    export_safetensors(model, out / form)
    save_file(frozen, out / f"{form}.safetensors")
