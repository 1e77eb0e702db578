"""FP8 and MXFP4 checkpoints, against torch's types and amd-quark's exports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import deepseek as tiny_deepseek
from support import oracle, shared, tiny

from finback import LLM, InputError
from finback.formats.schemes import read_scheme
from finback.hub.locate import open_checkpoint
from finback.models.registry import read_config
from finback.quant.encoding import to_floats
from finback.quant.small_floats import FP8, FP8_ROWS, MXFP4, SmallFloat, SmallFloats

DOWN = "model.layers.1.mlp.experts.3.down_proj.weight"
EVERY_BYTE = np.arange(256, dtype=np.uint8)[None]


def assert_reads_as(folder, wanted):
    checkpoint = open_checkpoint(folder)
    shapes = read_config(checkpoint).graph().shapes
    weights, kinds = checkpoint.weights(shapes), set()
    for name, shape in shapes.items():
        if len(shape) == 2:
            weight, cut = weights[name], shape[0] // 3
            parts = [to_floats(weight.rows(0, cut)), to_floats(weight.rows(cut, shape[0]))]
            np.testing.assert_array_equal(np.concatenate(parts), wanted[name].float().numpy())
            declared = checkpoint.encoding_of(name)
            assert declared == (
                weight.encoding if isinstance(weight.encoding, SmallFloat) else None
            )
            kinds.add(declared)
    return kinds - {None}


@pytest.mark.parametrize(
    ("form", "kinds"),
    [("fp8", {FP8}), ("excluded", {MXFP4}), ("global", {MXFP4}), ("override", {MXFP4, FP8_ROWS})],
)
def test_weights_decode_exactly(deepseek, form, kinds):
    wanted = load_file(deepseek(form, exact=True) / "model.safetensors")
    assert assert_reads_as(deepseek(form), wanted) == kinds


@pytest.mark.slow
def test_amd_quarks_own_exports_decode_exactly_and_run(deepseek, tmp_path):
    tools = Path(__file__).parents[2] / "build" / "quark-tools"
    subprocess.run([sys.executable, "-m", "venv", tools], check=True)
    pins = ["torch==2.13.0", "amd-quark==0.13", "transformers~=5.27", "accelerate", "ninja"]
    subprocess.run([tools / "bin/pip", "install", "--quiet", "--no-compile", *pins], check=True)
    script = Path(tiny.__file__).with_name("quark_export.py")
    path = {"PATH": f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = [tools / "bin/python", "-P", script, deepseek(), tmp_path]
    subprocess.run(command, check=True, env=os.environ | path, cwd=tmp_path)

    original, tokens = load_file(deepseek() / "model.safetensors"), tiny.tokens(100)
    for form, kinds in (("excluded", 1), ("global", 1), ("override", 2)):
        for file in deepseek().glob("tokenizer*"):
            (tmp_path / form / file.name).write_bytes(file.read_bytes())
        frozen = original | load_file(tmp_path / f"{form}.safetensors")
        assert len(assert_reads_as(tmp_path / form, frozen)) == kinds
        ours = MXFP4.encode(original[DOWN].numpy()).decode()
        np.testing.assert_array_equal(ours, frozen[DOWN].numpy())
        exact = tiny.copy(deepseek(), tmp_path / f"{form}-exact")
        save_file(frozen, exact / "model.safetensors", {"format": "pt"})
        with LLM(tmp_path / form) as llm:
            assert oracle.median_kl(oracle.logits(exact, tokens), llm.logits(tokens)) < 0.006


def test_every_byte_is_worth_what_torch_says_in_both_kinds_of_e4m3():
    rows = SmallFloats(FP8_ROWS, EVERY_BYTE, np.array([[0.75]], np.float32))
    wanted = torch.tensor(EVERY_BYTE).view(torch.float8_e4m3fn).float() * 0.75
    np.testing.assert_array_equal(rows.decode(), wanted)
    fnuz = rows.as_fnuz()
    got = torch.tensor(fnuz.codes).view(torch.float8_e4m3fnuz).float() * torch.tensor(fnuz.scales)
    assert wanted.isnan().sum() == 2  # which are refused at loading
    assert not got.isnan().any()
    assert got[~wanted.isnan()].equal(wanted[~wanted.isnan()])


def test_rounding_to_fp8_is_torchs(deepseek):
    name = "model.layers.0.mlp.up_proj.weight"
    original, rounded = (
        load_file(f / "model.safetensors") for f in (deepseek(), deepseek("fp8", exact=True))
    )
    np.testing.assert_array_equal(FP8.encode(original[name].numpy()).decode(), rounded[name])


def test_quarks_rules_apply_in_their_order():
    settings = tiny_deepseek.settings("global") | {
        "exclude": ["re:model.layers.61.mlp.sh.*", "model.layers.1", "*.o_proj", "lm_head"],
        "layer_quant_config": {
            "*self_attn*": {"weight": tiny_deepseek.FP8_ROWS},
            "model.layers.61*": {"weight": None},
        },
    }
    scheme = read_scheme({"quantization_config": settings}, "config.json")
    for module, wanted in {
        "1.mlp.up_proj": None,
        "10.mlp.up_proj": MXFP4,
        "10.self_attn.o_proj": None,
        "61.self_attn.q_a_proj": FP8_ROWS,
        "61.mlp.experts.0.up_proj": None,
        "61.mlp.shared_experts.up_proj": None,
    }.items():
        assert scheme.encoding(f"model.layers.{module}.weight") == wanted

    real = read_scheme(json.loads(shared.text("quark-mxfp4/config.json")), "config.json")
    assert (real.encoding(DOWN), real.encoding("model.layers.1.self_attn.o_proj.weight")) == (
        MXFP4,
        None,
    )


def test_a_tensors_dtype_outweighs_the_config(deepseek, tmp_path):
    folder = tiny.copy(deepseek("excluded"), tmp_path / "model")
    tiny.edit_json(folder / "config.json", quantization_config=tiny_deepseek.settings("global"))
    with LLM(folder) as claims_more, LLM(deepseek("excluded")) as honest:
        np.testing.assert_array_equal(claims_more.logits([1, 2, 3]), honest.logits([1, 2, 3]))


def _nan(tensor):
    tensor.view(torch.uint8)[0, 0] = 255
    return tensor


@pytest.mark.parametrize(
    ("form", "shard", "suffix", "change", "cause"),
    [
        ("fp8", 2, "_scale_inv", None, "_scale_inv in some shard"),
        ("global", 2, "_scale", None, "_scale_inv in some shard"),
        ("fp8", 2, "_scale_inv", lambda s: s[:1], r"shape \[1, 1\].* of \[2, 1\]"),
        ("global", 2, "_scale", lambda s: s.repeat(1, 2), r"shape \[160, 4\]"),
        ("global", 2, "_scale", lambda s: s.half(), "is F16"),
        ("fp8", 1, "", lambda w: w[:150], r"shape \[150, 64\]"),
        ("fp8", 1, "", lambda w: w.view(torch.float8_e5m2), "stored as F8_E5M2"),
        ("fp8", 1, "", _nan, "not finite"),
        ("global", 2, "_scale", _nan, "not finite"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_tensor_name(
    deepseek, tmp_path, form, shard, suffix, change, cause
):
    file = tiny.copy(deepseek(form), tmp_path / "model") / f"model-{shard}.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    old = tensors.pop(DOWN + suffix)
    save_file(tensors | ({DOWN + suffix: change(old).contiguous()} if change else {}), file)
    with pytest.raises(InputError, match=f"{DOWN}.*{cause}"):
        LLM(file.parent)


def test_an_unknown_scheme_is_refused_by_tensor_name(deepseek, tmp_path):
    folder = tiny.copy(deepseek("global"), tmp_path / "model")
    odd = {"*experts.3.down*": {"weight": tiny_deepseek.MXFP4 | {"dtype": "fp6_e2m3"}}}
    settings = tiny_deepseek.settings("global") | {"layer_quant_config": odd}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=f"{DOWN} as fp6_e2m3"):
        LLM(folder, lazy=True)
