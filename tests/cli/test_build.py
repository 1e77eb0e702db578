import onnx
import pytest
from onnx import helper
from support.shell import finback


def test_the_stock_builders_command_line(tiny_model, tmp_path):
    extra = ["int4_block_size=64", "accuracy_level=2", "is_symmetric=false", "filename=r1.onnx"]
    extra += ["int4_nodes_to_exclude=/lm_head/MatMul", "algo_config=rtn", "num_hidden_layers=1"]
    flags = ["-m", "ignored/name", "-i", tiny_model("qwen2"), "--extra_options", *extra]
    done = finback(
        "build", *flags, "-o", tmp_path / "out", "-p", "int4", "--execution_provider", "cpu"
    )
    assert done.stdout == "" and "Self-check" in done.stderr and "Wrote" in done.stderr

    nodes = onnx.load(tmp_path / "out/r1.onnx").graph.node
    products = [node for node in nodes if node.op_type.startswith("MatMul")]
    assert [node.op_type for node in products] == ["MatMulNBits"] * 5 + ["MatMul"]
    form = {a.name: helper.get_attribute_value(a) for a in products[0].attribute}
    assert (form["block_size"], form["accuracy_level"], len(products[0].input)) == (64, 2, 4)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("use_paged_attention=true", "use_paged_attention is not supported"),
        ("int4_algo_config=k_quant", "does not support the value 'k_quant'"),
        ("hf_remote=true", "hf_remote does not support"),
        ("block_size", "block_size does not support the value ''"),
    ],
)
def test_an_unsupported_extra_option_is_named(tmp_path, extra, message):
    assert (
        message
        in finback("build", "r1-1.5b", "-o", tmp_path, "--extra_options", extra, status=2).stderr
    )
