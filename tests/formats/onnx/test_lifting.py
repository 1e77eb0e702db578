"""Runs ONNX folders from other tools on each runner, and compares with ONNX Runtime."""

import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import genai, oracle, tiny

from finback import LLM, InputError, SamplingParams, build
from finback.quant.rtn import rtn

TOKENS = tiny.tokens(70)
GREEDY = SamplingParams(temperature=0, max_tokens=20, min_length=1000)
# The most mean KL from ONNX Runtime on the same file. Quantised products round activations.
BOUNDS = {"fp32": 1e-8, "fp16": 1e-4, "int8": 5e-3, "int4": 5e-3}


def check(model, graph, runners, bound, tokens=TOKENS):
    wanted = genai.logits(graph, tokens)
    assert LLM(model, lazy=True).plan.runner == runners[0]
    for runner in runners:
        logits = LLM(model, runner=runner, device="cpu").logits(tokens)
        assert oracle.mean_kl(wanted, logits[-len(wanted) :]) < bound


RUNNERS = ["native", "torch", "onnxruntime"]


@pytest.mark.parametrize(
    "recipe",
    [
        "fp32 cpu",
        "int4 cpu",
        "int8 cpu",
        "int4 cpu is_symmetric=false block_size=16",
        "int4 cpu block_size=128 prune_lm_head=true",
        "int4 cpu op_types_to_quantize=MatMul/Gather",
        "int4 cpu algo_config=k_quant_mixed block_size=16",
        "int4 cuda",
        "fp16 dml",
    ],
)
@pytest.mark.parametrize("name", ["qwen2-even", "qwen3-even"])
def test_the_stock_builders_folders(stock, name, recipe):
    folder = stock(*recipe.split(), *["fuse_qk_norm_gqa=false"] * ("cuda" in recipe), name=name)
    check(folder, folder / "model.onnx", RUNNERS, BOUNDS[recipe[:4]])


def test_the_multi_head_form_that_onnx_runtime_itself_fails_on(stock, tiny_model):
    llm = LLM(stock("fp16", "cpu"))
    assert llm.plan.runner == "native"
    assert (
        oracle.mean_kl(oracle.logits(tiny_model("qwen2-even"), TOKENS), llm.logits(TOKENS)) < 1e-4
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen2-0.5b"])
def test_finbacks_own_folders_with_scaled_rope_and_tied_weights(tiny_model, tmp_path, name):
    folder = build(tiny_model(name), tmp_path / "out")
    check(folder, folder / "model.onnx", RUNNERS, BOUNDS["int4"])


@pytest.mark.parametrize("runner", RUNNERS)
def test_greedy_tokens_are_genais(stock, runner):
    [reply] = LLM(stock(), runner=runner).generate([TOKENS], GREEDY)
    assert reply.token_ids == genai.greedy(stock(), TOKENS, 20)[0]


def test_lifted_codes_and_scales_are_the_files_own(stock, tiny_model):
    """The builder rounds as rtn does, so if nothing is rounded again the two are the same."""
    lifted = LLM(stock("int4", "cpu"), lazy=True)
    source = LLM(tiny_model("qwen2-even"), lazy=True)
    shapes = lifted.plan.graph.shapes
    ours, exact = (llm.model.checkpoint.weights(shapes) for llm in (lifted, source))
    for name in (name for name in shapes if name.endswith("proj.weight")):
        blocks = ours[name].rows(0, shapes[name][0])
        wanted = rtn(exact[name].rows(0, shapes[name][0]), blocks.encoding)
        assert np.array_equal(blocks.codes, wanted.codes) and np.array_equal(
            blocks.scales, wanted.scales
        )


def edited(folder, target, edit):
    """Returns an edited copy of an ONNX folder, with its weights inline."""
    model = onnx.load(tiny.copy(folder, target) / "model.onnx")
    edit(model.graph)
    (target / "model.onnx.data").unlink()
    onnx.save(model, target / "model.onnx")
    return target


def test_names_mean_nothing_and_weights_may_be_inline(stock, tmp_path):
    def rename(graph):
        kept, new = {"", *(value.name for value in (*graph.input, *graph.output))}, {}
        for item in (*graph.initializer, *graph.value_info):
            item.name = (
                item.name if item.name in kept else new.setdefault(item.name, f"v{len(new)}")
            )
        for node in graph.node:
            node.name = ""
            for names in (node.input, node.output):
                names[:] = [n if n in kept else new.setdefault(n, f"v{len(new)}") for n in names]

    folder = edited(stock("int4", "cpu"), tmp_path / "out", rename)
    check(folder, folder / "model.onnx", RUNNERS, BOUNDS["int4"])


def first(graph, kind):
    return next(node for node in graph.node if node.op_type == kind)


def with_attribute(kind, **changes):
    def edit(graph):
        node = first(graph, kind)
        kept = [a for a in node.attribute if a.name not in changes]
        node.ClearField("attribute")
        node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in changes.items())])

    return edit


def insert_tanh(graph):
    node = first(graph, "GroupQueryAttention")
    extra = helper.make_node("Tanh", ["before"], node.output[:1])
    node.output[0] = "before"
    graph.node.insert(list(graph.node).index(node) + 1, extra)


def bend_the_table(graph):
    tensor = next(t for t in graph.initializer if t.name == "cos_cache")
    table = numpy_helper.to_array(tensor).copy()
    table[37] *= 0.5
    tensor.CopyFrom(numpy_helper.from_array(table, tensor.name))


CHANGES = {
    "softcap=2": with_attribute("GroupQueryAttention", softcap=2.0),
    "rotary_interleaved=1": with_attribute("GroupQueryAttention", rotary_interleaved=1),
    "has the scale": with_attribute("GroupQueryAttention", scale=0.5),
    "more than one epsilon": with_attribute("SkipSimplifiedLayerNormalization", epsilon=0.5),
    "Tanh .* stands where": insert_tanh,
    "comes from no|stands where": lambda graph: setattr(first(graph, "Sigmoid"), "op_type", "Relu"),
    "RoPE tables": bend_the_table,
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_graph_with_one_change_is_not_lifted_and_still_answers_right(stock, tmp_path, reason):
    folder = edited(stock(), tmp_path / "out", CHANGES[reason])
    original = genai.logits(stock() / "model.onnx", TOKENS)
    assert oracle.mean_kl(original, genai.logits(folder / "model.onnx", TOKENS)) > 1e-6
    check(folder, folder / "model.onnx", ["onnxruntime"], BOUNDS["fp32"])
    with pytest.raises(InputError, match=reason):
        LLM(folder, runner="native")


def test_a_window_on_one_layer_is_lifted(stock, tmp_path):
    slide = with_attribute("GroupQueryAttention", local_window_size=8)
    folder = edited(stock(), tmp_path / "out", slide)
    original = genai.logits(stock() / "model.onnx", TOKENS)
    assert oracle.mean_kl(original, genai.logits(folder / "model.onnx", TOKENS)) > 1e-6
    check(folder, folder / "model.onnx", ["native", "onnxruntime"], BOUNDS["fp32"])


def test_a_mask_that_is_not_causal_is_noticed(stock, tmp_path):
    def loosen(graph):
        first(graph, "Less").input.reverse()

    with pytest.raises(InputError, match="not a causal mask"):
        LLM(edited(stock("fp16", "cpu"), tmp_path / "out", loosen), runner="native")


def test_a_float_graph_can_be_quantised_on_the_way(stock, tiny_model):
    lifted, direct = (
        LLM(model, quantizer="search") for model in (stock(), tiny_model("qwen2-even"))
    )
    assert oracle.mean_kl(direct.logits(TOKENS), lifted.logits(TOKENS)) < BOUNDS["int4"]


@pytest.fixture(params=["qwen2-even", "smollm"])
def source(request, tiny_model, tmp_path):
    """A tiny model whose RoPE settings use the keys that transformers 4 reads."""
    if request.param == "smollm":
        return request.getfixturevalue("smollm")
    folder = tiny.copy(tiny_model(request.param), tmp_path / "source")
    tiny.edit_json(folder / "config.json", rope_theta=10000.0)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["current int4 cpu", "current fp32 cpu", "0.6 int4 cpu", "0.6 fp32 cuda"]
)
def test_builders_old_and_new(old_python, source, tmp_path, recipe):
    version, precision, provider = recipe.split()
    folder = tmp_path / "out"
    if version == "current":
        genai.stock_build(source, folder, precision, provider)
    else:
        flags = ["-i", source, "-o", folder, "-c", tmp_path, "-p", precision, "-e", provider]
        subprocess.run([old_python, "-m", "onnxruntime_genai.models.builder", *flags], check=True)
    tokens = LLM(source, lazy=True).tokenizer.encode(
        "The fin whale is the second largest animal. " * 4
    )
    check(folder, folder / "model.onnx", RUNNERS, BOUNDS[precision], tokens)
    if precision == "fp32":
        chunked = LLM(folder, runner="onnxruntime", device="cpu", max_num_batched_tokens=7)
        assert (
            chunked.generate([tokens], GREEDY)[0].token_ids
            == LLM(folder).generate([tokens], GREEDY)[0].token_ids
        )
    if recipe == "current fp32 cpu":
        assert (
            LLM(folder).generate([tokens], GREEDY)[0].token_ids
            == genai.greedy(folder, tokens, 20)[0]
        )


@pytest.mark.slow
def test_an_optimum_export_and_its_dynamic_quantisation(old_python, source, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    out, task = tmp_path / "out", ["--task", "text-generation-with-past"]
    subprocess.run(
        [old_python.with_name("optimum-cli"), "export", "onnx", "-m", source, *task, out],
        check=True,
    )
    quantize_dynamic(out / "model.onnx", out / "model_quantized.onnx")
    for graph in (out / "model.onnx", out / "model_quantized.onnx"):
        check(graph, graph, ["onnxruntime"], BOUNDS["fp32"])
    [reply] = LLM(out / "model.onnx", max_num_batched_tokens=16).generate([TOKENS], GREEDY)
    [wanted] = LLM(source, precision="fp32").generate([TOKENS], GREEDY)
    assert reply.token_ids == wanted.token_ids
