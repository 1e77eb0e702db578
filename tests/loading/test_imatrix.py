"""The default quantiser: what it preserves exactly, and what it gains."""

import itertools

import numpy as np
import pytest
from support import oracle, tiny

from finback import LLM, InputError, build
from finback.formats.cache import list_files
from finback.formats.tensor_file import read_header
from finback.quant.imatrix import Moments, Rotation
from finback.quant.integer import Integer
from finback.quant.quantize import search

TOKENS = tiny.tokens(60)


@pytest.mark.parametrize("encoding", [Integer(3), Integer(4, 64, symmetric=False)], ids=str)
def test_a_rotation_keeps_the_product_and_its_bias_the_mean(isa, encoding):
    random = np.random.default_rng(0)
    weights, x = (random.standard_normal((rows, 75), np.float32) for rows in (40, 200))
    x = (x + 1) * np.float32(10) ** random.uniform(-1, 2, 75).astype(np.float32)
    rotation = Rotation(Moments.of(x))
    exact, inputs = rotation.weights(weights), rotation.inputs(x)
    np.testing.assert_allclose(inputs @ exact.T, x @ weights.T, atol=2e-3)

    rounded = search(exact, encoding)
    errors = inputs @ (exact - rounded.decode()).T
    np.testing.assert_allclose(rotation.mean_error(exact, rounded), errors[1:].mean(0), atol=2e-3)
    plain = x @ (weights - search(weights, encoding).decode()).T
    assert errors.std(0).mean() < 0.8 * plain.std(0).mean()


@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
def test_codes_pack_into_their_bits(bits):
    encoding = Integer(bits)
    codes = np.random.default_rng(0).integers(0, 2**bits, (3, 2, 32), np.uint8)
    packed = encoding.pack(codes)
    assert packed.shape == (3, 2, 4 * bits) and np.array_equal(encoding.unpack(packed), codes)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "llama-biased"])
def test_at_8_bits_it_is_the_model_of_transformers(tiny_model, runner, name):
    """The column scales, the rotation and the folded norms lose nothing beyond rounding."""
    llm = LLM(tiny_model(name), runner=runner, precision="int8", quantizer="imatrix")
    assert oracle.mean_kl(oracle.logits(tiny_model(name), TOKENS), llm.logits(TOKENS)) < 0.004


def test_each_further_bit_loses_less_and_takes_its_true_size(folder, home):
    exact, losses = oracle.logits(folder, TOKENS), []
    for bits in (3, 4, 5, 6):
        losses.append(oracle.mean_kl(exact, LLM(folder, precision=f"int{bits}").logits(TOKENS)))
        [file] = (each for each in list_files() if each.variant == f"int{bits}-imatrix")
        up = read_header(file.path)[0][f"model.layers.0.mlp.up_proj:rotated/matrix/int{bits}"]
        assert up.stop - up.start == 160 * 96 * (bits + 0.5) / 8
    assert all(more > 2 * less for more, less in itertools.pairwise(losses))


def test_packing_twice_gives_the_same_bytes(folder, home):
    def packed(threads):
        LLM(folder, threads=threads).close()
        found = {file.variant: file.path.read_bytes() for file in list_files()}
        for file in list_files():
            file.path.unlink()
        return found

    first = packed(1)
    assert list(first) == ["imatrix", "int4-imatrix"] and packed(3) == first


def test_experts_get_the_quantiser_that_needs_no_data(deepseek):
    assert LLM(deepseek(), precision="int5", lazy=True).plan.precision == "int5"
    assert LLM(deepseek(), lazy=True).plan.precision == "int4-lookup"
    assert LLM(deepseek(), runner="torch", precision="int4", lazy=True).plan.precision == "int4"
    with pytest.raises(InputError, match="imatrix cannot calibrate routed experts"):
        LLM(deepseek(), quantizer="imatrix")


@pytest.mark.parametrize("precision", ["int3", "int5", "int6"])
def test_only_the_native_runner_has_the_other_widths(folder, tmp_path, precision):
    with pytest.raises(InputError, match=f"Only the native runner has {precision}"):
        LLM(folder, precision=precision, runner="torch")
    with pytest.raises(InputError, match=f"ONNX Runtime has no {precision}"):
        build(folder, tmp_path / "out", precision=precision)
    with pytest.raises(InputError, match=f"{precision} has no zero points"):
        LLM(folder, precision=precision, quant_asymmetric=True)


def test_gptq_gains_on_it_at_any_width(folder, home, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox. " * 200, encoding="utf-8")
    usual = LLM(folder, precision="int3")
    [tokens] = usual.model.read_windows(text, 300)
    exact, gptq = oracle.logits(folder, tokens), LLM(folder, precision="int3", calibration=text)
    assert oracle.mean_kl(exact, gptq.logits(tokens)) < 0.5 * oracle.mean_kl(
        exact, usual.logits(tokens)
    )


def test_lookup_is_int4_on_the_native_runner_alone(folder, tmp_path):
    exact = oracle.logits(folder, TOKENS)
    bent, even = (LLM(folder, quantizer=name) for name in ("lookup", "search"))
    assert bent.plan.size == even.plan.size
    assert oracle.mean_kl(exact, bent.logits(TOKENS)) < 0.2
    with pytest.raises(InputError, match="a form of int4"):
        LLM(folder, quantizer="lookup", precision="int5")
    with pytest.raises(InputError, match="Only the native runner has lookup"):
        LLM(folder, quantizer="lookup", runner="torch")
    with pytest.raises(InputError, match="ONNX Runtime has no lookup"):
        build(folder, tmp_path / "out", quantizer="lookup")
