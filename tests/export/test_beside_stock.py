"""Compares built graphs with those of GenAI's own builder, node by node."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import genai, oracle, tiny

from finback import build

TOKENS = tiny.tokens(40)


def compare(ours, theirs):
    """Walks both graphs back from their outputs."""
    graphs = [onnx.load(folder / "model.onnx").graph for folder in (ours, theirs)]
    makers = [
        {name: (node, i) for node in g.node for i, name in enumerate(node.output)} for g in graphs
    ]
    weights = [{tensor.name: tensor for tensor in g.initializer} for g in graphs]
    matched = set()

    def attributes(node):
        values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        return {
            k: numpy_helper.to_array(v).tolist() if k == "value" else v for k, v in values.items()
        }

    def operands(node):
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        return names

    def same_weights(a, b, rope):
        assert (a.data_type, a.dims) == (b.data_type, b.dims)
        x, y = (numpy_helper.to_array(t).astype(np.float32) for t in (a, b))
        if rope:  # angles differ in their last bit, which may tip a narrow float
            np.testing.assert_allclose(x, y, atol=1e-4 if a.data_type == a.FLOAT else 8e-3)
        else:
            np.testing.assert_array_equal(x, y, err_msg=a.name)

    def same(a, b):
        if a in weights[0]:
            same_weights(weights[0][a], weights[1][b], rope=a.endswith("_cache"))
        elif not a or a not in makers[0]:
            assert a == b
        else:
            (x, i), (y, j) = makers[0][a], makers[1][b]
            assert (x.domain, x.op_type, i, attributes(x)) == (
                y.domain,
                y.op_type,
                j,
                attributes(y),
            )
            if x.name not in matched:
                matched.add(x.name)
                for pair in zip(operands(x), operands(y), strict=True):
                    same(*pair)

    for ends in ([g.input for g in graphs], [g.output for g in graphs]):
        types = [{v.name: v.type.tensor_type.elem_type for v in end} for end in ends]
        assert types[0] == types[1]
    for output in graphs[1].output:
        same(output.name, output.name)
    assert len(matched) == len(graphs[0].node) == len(graphs[1].node)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cuda", p) for p in ("int4", "int8", "fp16", "bf16")]
    + [("dml", p) for p in ("int4", "int8", "fp16")]
    + [("cpu", p) for p in ("int4", "fp32")],
)
@pytest.mark.parametrize("name", ["qwen2-even", "qwen3-even", "llama-even"])
def test_the_same_nodes_attributes_and_weights(tiny_model, tmp_path, name, device, precision):
    source, quantizer = tiny_model(name), "rtn" if precision.startswith("int") else None
    ours = build(source, tmp_path / "ours", device=device, precision=precision, quantizer=quantizer)
    # By default it folds Qwen3's head norms into attention on CUDA, which few runtimes read.
    compare(
        ours,
        genai.stock_build(source, tmp_path / "stock", precision, device, "fuse_qk_norm_gqa=false"),
    )


def test_the_comparison_notices_a_difference(tiny_model, tmp_path):
    source = tiny_model("qwen2-even")
    stock = genai.stock_build(source, tmp_path / "stock")
    for options in ({"quantizer": "rtn", "accuracy_level": 1}, {}):
        with pytest.raises((AssertionError, KeyError)):
            compare(build(source, tmp_path / "ours", **options), stock)


@pytest.mark.parametrize("device", ["cuda", "dml"])
@pytest.mark.parametrize(("precision", "bound"), [("fp16", 1e-4), ("int8", 2e-3), ("int4", 0.2)])
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_gpu_graphs_run_on_the_cpu_provider(tiny_model, tmp_path, name, device, precision, bound):
    folder = build(tiny_model(name), tmp_path / "out", device=device, precision=precision)
    logits = genai.logits(folder / "model.onnx", TOKENS)
    assert oracle.mean_kl(oracle.logits(tiny_model(name), TOKENS), logits) < bound


def test_the_graph_passes_onnxs_checker(tiny_model, tmp_path):
    model = onnx.load(build(tiny_model("qwen3"), tmp_path / "out") / "model.onnx")
    for node in model.graph.node:
        if node.op_type == "SimplifiedLayerNormalization":  # which only ONNX Runtime has there
            node.domain = "com.microsoft"
    onnx.checker.check_model(model)
    assert model.opset_import[0].version == 21
