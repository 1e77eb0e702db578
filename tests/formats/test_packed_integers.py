"""Safetensors in the forms of AWQ, GPTQ and compressed-tensors keep their own codes."""

import numpy as np
import pytest
from support import deepseek, gguf_files, oracle, tiny

from finback import LLM, InputError

TOKENS, GROUP = tiny.tokens(60), 32
WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}


def compressed(**more):
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS | more}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
# Each form's settings, and whether it has zero points and scattered groups.
FORMS = {
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True},
        True,
        False,
    ),
    "gptq": (GPTQ | {"sym": True}, False, False),
    "gptq, zeros": (GPTQ | {"sym": False}, True, False),
    "gptq_v2": (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, True, False),
    "gptq, reordered": (GPTQ | {"desc_act": True}, False, True),
    "compressed": (compressed(symmetric=True), False, False),
    "compressed, zeros": (compressed(symmetric=False), True, False),
    "compressed, reordered": (compressed(actorder="group"), False, True),
}


def words(codes, order=range(8)):
    """Packs each row's 4-bit codes into 32-bit words, eight to a word."""
    shifted = (codes[:, own::8].astype(np.uint32) << 4 * place for place, own in enumerate(order))
    return np.ascontiguousarray(sum(shifted).astype(np.uint32)).view(np.int32)


def stored(form, codes, scales, zeros, groups):
    _, has_zeros, reordered = FORMS[form]
    if form == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": words(codes.T, order),
            "qzeros": words(zeros.T, order),
            "scales": scales.T,
        }
    if form.startswith("gptq"):
        return {
            "qweight": words(codes).T,
            "qzeros": words(zeros.T - (form != "gptq_v2")),
            "scales": scales.T,
            "g_idx": groups,
        }
    own = {
        "weight_packed": words(codes),
        "weight_scale": scales,
        "weight_shape": np.array(codes.shape),
    }
    own |= {"weight_zero_point": words(zeros.T).T} if has_zeros else {}
    return own | ({"weight_g_idx": groups} if reordered else {})


def quantized(source, target, form, only="", **more):
    """Returns a quantised checkpoint, and a copy that holds the same values in floats."""
    random, (settings, has_zeros, reordered), packed = np.random.default_rng(0), FORMS[form], {}

    def round_all(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and only in name]:
            rows, columns = tensors[name].shape
            codes = random.integers(0, 16, (rows, columns))
            scales = random.uniform(0.01, 0.04, (rows, columns // GROUP)).astype(np.float16)
            zeros = random.integers(6, 10, scales.shape) if has_zeros else np.full(scales.shape, 8)
            groups = ((random.permutation if reordered else np.arange)(columns) // GROUP).astype(
                np.int32
            )
            tensors[name] = np.ascontiguousarray(
                (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32), np.float32
            )
            packed[name] = stored(form, codes, scales, zeros, groups)

    def pack_all(tensors):
        for name, parts in packed.items():
            del tensors[name]
            tensors |= {
                name.removesuffix("weight") + k: np.ascontiguousarray(v) for k, v in parts.items()
            }

    tiny.edit_weights(exact := tiny.copy(source, target / "exact"), round_all)
    tiny.edit_weights(folder := tiny.copy(source, target / "model"), pack_all)
    tiny.edit_json(folder / "config.json", quantization_config=settings | more)
    return folder, exact


@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_logits_of_its_values(tiny_model, tmp_path, runner, form, caplog):
    folder, exact = quantized(tiny_model("qwen2-even"), tmp_path, form)
    llm, (_, has_zeros, reordered) = LLM(folder, runner=runner), FORMS[form]
    assert llm.plan.precision == ("int8" if reordered else "int4" + "-asym" * has_zeros)
    assert oracle.mean_kl(oracle.logits(exact, TOKENS), llm.logits(TOKENS)) < 0.004
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("gptq, reordered", {"desc_act": False}, "other zero points or groups"),
        ("gptq, zeros", {"sym": True}, "other zero points or groups"),
        ("gptq", {"group_size": 64}, "scales must be F16 of the shape"),
        ("gptq", {"bits": 3}, "bits should be 4 or 8"),
        ("awq", {"version": "gemv"}, "version should be"),
        ("compressed", {"format": "marlin-24"}, "format should be"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_config_that_is_wrong_or_of_another_form_is_refused(
    tiny_model, tmp_path, form, change, cause
):
    folder, _ = quantized(tiny_model("qwen2-even"), tmp_path, form)
    tiny.edit_json(folder / "config.json", quantization_config=FORMS[form][0] | change)
    with pytest.raises(InputError, match=cause):
        LLM(folder)


@pytest.mark.parametrize("form", ["awq", "gptq, zeros", "compressed"])
def test_fused_projections_keep_their_codes(tiny_model, tmp_path, form, caplog):
    folder, exact = quantized(tiny_model("phi3-even"), tmp_path, form)
    llm = LLM(folder)
    weights, floats = (
        each.planned.checkpoint.weights(llm.plan.graph.shapes)
        for each in (llm, LLM(exact, lazy=True))
    )
    assert all(np.array_equal(weights.floats(name), floats.floats(name)) for name in floats.tensors)
    assert oracle.median_kl(oracle.logits(exact, TOKENS), llm.logits(TOKENS)) < 0.004
    assert "not used" not in caplog.text


def test_only_the_routed_experts_may_be_packed_as_kimis_are(tmp_path, runner, caplog):
    source = deepseek.save(tmp_path / "source", **gguf_files.V3_SIZES, num_hidden_layers=2)
    floats = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"]
    folder, exact = quantized(source, tmp_path, "compressed", ".experts.", ignore=floats)
    tiny.edit_json(folder / "config.json", model_type="kimi_k2")
    llm = LLM(folder, runner=runner)
    matrices = [param for node in llm.plan.graph.nodes for param in node.matrices]
    assert all((param.encoding.bits == 4) == (".experts." in param.name) for param in matrices)
    assert oracle.median_kl(oracle.logits(exact, TOKENS), llm.logits(TOKENS)) < 0.006
    assert "not used" not in caplog.text
