"""FP8 and W8A8 checkpoints, quantised and saved by the compressed-tensors library itself."""

import numpy as np
import pytest
from support import oracle, tiny

from finback import LLM

TOKENS = tiny.tokens(60)
# By name: a preset of the library, changes to its settings for weights, and Finback's encoding.
FORMS = {
    "FP8": ("FP8", {}, "fp8"),
    "FP8-dynamic": ("FP8_DYNAMIC", {}, "fp8"),
    "FP8-block": ("FP8_BLOCK", {"block_structure": [32, 32]}, "fp8"),
    "W8A8": ("W8A8", {}, "int8"),
    "W8A8 per tensor": ("W8A8", {"strategy": "tensor"}, "int8"),
    "W8A8 with zero points": ("W8A8", {"symmetric": False}, "int8"),
    "W4A16": ("W4A16", {"group_size": 32}, "int4"),
}


def quantized(source, root, preset, changes):
    """Returns the compressed checkpoint, and a copy with the values that the library gives it."""
    import torch
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, model = quantization.preset_name_to_scheme(preset, ["Linear"]), oracle.model(source)
    scheme.weights = args = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    values = {}
    for name, module in model.named_modules():
        if (scales := getattr(module, "weight_scale", None)) is None:
            continue
        (rows, columns), weight = (*scales.shape, 1)[:2], module.weight.data
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        scales.data = scale.reshape(scales.shape)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.reshape(scales.shape)
        zeros = getattr(module, "weight_zero_point", None)
        with torch.no_grad():
            values[f"{name}.weight"] = fake_quantize(weight, scales, zeros, args).numpy()
    folder, exact = (tiny.copy(source, root / name) for name in ("model", "exact"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny.edit_weights(exact, lambda tensors: tensors.update(values))
    return folder, exact


@pytest.mark.parametrize(
    ("name", "form"), [*(("qwen2-even", form) for form in FORMS), ("phi4-even", "W8A8")]
)
def test_it_keeps_the_librarys_values(tiny_model, tmp_path, name, form, caplog):
    preset, changes, encoding = FORMS[form]
    folder, exact = quantized(tiny_model(name), tmp_path, preset, changes)
    llm, reference = LLM(folder), LLM(exact, lazy=True)
    checkpoint, shapes = llm.planned.checkpoint, llm.plan.graph.shapes
    weights, floats = checkpoint.weights(shapes), reference.planned.checkpoint.weights(shapes)
    for tensor in shapes:
        np.testing.assert_allclose(weights.floats(tensor), floats.floats(tensor), rtol=1e-6)
    down = "model.layers.1.mlp.down_proj.weight"
    declared = LLM(folder, lazy=True).model.checkpoint.encoding_of(down)
    assert declared == weights[down].encoding and declared.precision == encoding
    assert oracle.mean_kl(oracle.logits(exact, TOKENS), llm.logits(TOKENS)) < 0.004
    assert "not used" not in caplog.text
