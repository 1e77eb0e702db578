"""Phi's rope and windows in ONNX: folders that Finback builds, and those of GenAI's builder."""

import json
import subprocess
from functools import cache

import onnx
import pytest
from support import genai, oracle, tiny

from finback import LLM, InputError, build

SHORT, LONG = tiny.tokens(70), tiny.tokens(400)  # LongRoPE's original length lies between them


@pytest.fixture(scope="module")
def source(tiny_model, tmp_path_factory):
    """Copies a tiny Phi with the config keys of the published ones, which GenAI's builder needs."""

    @cache
    def folder(name):
        copy = tiny.copy(tiny_model(name), tmp_path_factory.mktemp("phi") / name)
        rope = json.loads((copy / "config.json").read_bytes())["rope_parameters"]
        tiny.edit_json(copy / "config.json", rope_parameters=rope | {"type": rope["rope_type"]})
        return copy

    return folder


@pytest.mark.parametrize(
    ("name", "prompt", "options"),
    [
        ("phi4-even", SHORT, {}),
        ("phi3-even", SHORT, {}),
        ("phi3-even", SHORT, {"pipeline": True}),
        ("phi4-mini-even", SHORT, {}),
        ("phi4-mini-even", LONG, {"max_model_len": 1024}),
    ],
    ids=lambda each: str(len(each) if isinstance(each, list) else each),
)
def test_a_built_folder_in_genai_and_lifted_again(tiny_model, tmp_path, name, prompt, options):
    folder = build(tiny_model(name), tmp_path / "out", precision="fp32", **options)
    tokens, logits = genai.greedy(folder, prompt, 24)
    wanted = oracle.logits(tiny_model(name), prompt + tokens)
    assert oracle.mean_kl(wanted[len(prompt) - 1 : -1], logits) < 1e-8
    if "pipeline" not in options:
        with LLM(folder, runner="native") as llm:
            assert oracle.mean_kl(wanted, llm.logits(prompt + tokens)) < 1e-8


@pytest.mark.parametrize("device", ["cuda", "dml"])
def test_partial_rope_for_a_gpu(tiny_model, tmp_path, device):
    folder = build(tiny_model("phi4-mini-even"), tmp_path / "out", precision="fp16", device=device)
    wanted = oracle.logits(tiny_model("phi4-mini-even"), SHORT)
    assert oracle.mean_kl(wanted, genai.logits(folder / "model.onnx", SHORT)) < 1e-4
    assert oracle.mean_kl(wanted, LLM(folder, runner="native", device="cpu").logits(SHORT)) < 1e-4


@pytest.mark.slow
def test_fused_projections_are_quantised_as_the_native_runner_has_them(tiny_model, tmp_path):
    folder = build(tiny_model("phi4-mini-even"), tmp_path / "out", quantizer="search")
    native = LLM(tiny_model("phi4-mini-even"), quantizer="search").logits(SHORT)
    assert oracle.mean_kl(genai.logits(folder / "model.onnx", SHORT), native) < 5e-3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt-oss-even", {}, "no experts or attention sinks"),
        ("phi3-even", {"device": "dml"}, "--max-model-len 21"),
    ],
)
def test_what_cannot_be_built_is_refused(tiny_model, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny_model(name), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_window_that_spans_the_context_is_no_obstacle(tiny_model, tmp_path):
    options = {"device": "dml", "precision": "fp16", "max_model_len": 21}
    graph = build(tiny_model("phi3-even"), tmp_path / "out", **options) / "model.onnx"
    wanted = oracle.logits(tiny_model("phi3-even"), SHORT[:21])
    assert oracle.mean_kl(wanted, genai.logits(graph, SHORT[:21])) < 1e-4


def test_a_width_of_rope_that_onnx_runtime_cannot_turn_is_refused(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("phi4-even"), tmp_path / "source")
    tiny.edit_json(folder / "config.json", partial_rotary_factor=0.5, rope_parameters=None)
    with pytest.raises(InputError, match="RoPE dimension that is a multiple of 16"):
        build(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [("fp32 cpu", 1e-8), ("fp16 dml", 1e-4)]
    + [pytest.param(f"fp16 {device}", 1e-4, marks=pytest.mark.slow) for device in ("cpu", "cuda")],
)
def test_the_stock_builders_longrope_is_lifted(source, tmp_path, caplog, recipe, bound):
    folder = genai.stock_build(source("phi4-mini-even"), tmp_path / "out", *recipe.split())
    for tokens, context in ((SHORT, None), (LONG, 1024)):
        with LLM(folder, device="cpu", max_model_len=context) as llm:
            assert (llm.plan.runner, llm.context) == ("native", context or 320)
            wanted = oracle.logits(source("phi4-mini-even"), tokens)
            assert oracle.mean_kl(wanted, llm.logits(tokens)) < bound
    assert "is ignored" not in caplog.text
    assert LLM(folder, device="cpu", runner="onnxruntime", lazy=True).context == 320


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3-even", "phi4-mini-even"])
def test_the_stock_builders_int4_folders_on_each_runner(source, tmp_path, name):
    folder = genai.stock_build(source(name), tmp_path / "out")
    wanted = genai.logits(folder / "model.onnx", SHORT)
    for runner in ("native", "onnxruntime"):
        assert oracle.mean_kl(wanted, LLM(folder, runner=runner).logits(SHORT)) < 5e-3


@pytest.mark.slow
def test_the_stock_builders_windows(tiny_model, tmp_path):
    """GenAI's builder writes a sliding window only for the layers that the config lists."""
    source = tiny.copy(tiny_model("phi3-even"), tmp_path / "source")
    tiny.edit_json(source / "config.json", layer_types=["sliding_attention"] * 2)
    folder = genai.stock_build(source, tmp_path / "out", "fp32")
    for runner in ("native", "onnxruntime"):
        logits = LLM(folder, runner=runner, max_num_batched_tokens=16).logits(SHORT)
        assert oracle.mean_kl(oracle.logits(tiny_model("phi3-even"), SHORT), logits) < 1e-8


def test_tables_that_change_at_another_length_are_not_lifted(source, tmp_path):
    folder = genai.stock_build(source("phi4-mini-even"), tmp_path / "out", "fp32")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Greater").op_type = "GreaterOrEqual"
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(InputError, match="does not tell long sequences from short ones"):
        LLM(folder, runner="native")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3-even", "phi4-mini-even"])
def test_an_old_builders_folders(old_python, tiny_model, tmp_path, name):
    """Most published folders come from a builder of this age."""
    source, folder = tiny.copy(tiny_model(name), tmp_path / "source"), tmp_path / "out"
    rope = json.loads((source / "config.json").read_bytes())["rope_parameters"]
    factors = {key: rope[key] for key in ("short_factor", "long_factor") if key in rope}
    old = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    scaling = {"type": "longrope", **factors} if factors else None
    tiny.edit_json(source / "config.json", rope_parameters=None, rope_scaling=scaling, **old)
    flags = ["-i", source, "-o", folder, "-c", tmp_path, "-p", "fp32", "-e", "cpu"]
    subprocess.run([old_python, "-m", "onnxruntime_genai.models.builder", *flags], check=True)
    logits = LLM(folder, runner="native").logits(SHORT)
    assert oracle.mean_kl(genai.logits(folder / "model.onnx", SHORT), logits) < 1e-8
