import numpy as np
import pytest
from onnxruntime.capi import _pybind_state as runtime

from finback.quant.encoding import pad
from finback.quant.integer import INT4, Integer
from finback.quant.rtn import rtn


@pytest.mark.parametrize("float_type", [np.float32, np.float16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("precision", "block"), [("int4", 32), ("int4", 16), ("int4", 128), ("int8", 32)]
)
def test_it_is_onnx_runtimes_rounding_bit_for_bit(precision, block, symmetric, float_type):
    weights = np.random.default_rng(0).standard_normal((300, 200), np.float32) * 0.05
    weights[:150] = np.round(weights[:150] * 256) / 256  # few bits, as in bf16, so that ties occur
    weights[0], weights[1] = 0, np.abs(weights[1])
    encoding = Integer(int(precision[3:]), block, symmetric)
    ours, bits, count = rtn(weights, encoding, float_type), encoding.bits, -(-200 // block)

    codes = np.zeros((300, count, block * bits // 8), np.uint8)
    scales, zeros = (
        np.zeros((300, count), float_type),
        np.zeros((300, -(-count * bits // 8)), np.uint8),
    )
    quantize = getattr(runtime, f"quantize_matmul_{bits}bits")
    quantize(
        codes, weights.T.astype(float_type, order="C"), scales, zeros, block, 300, 200, symmetric
    )

    assert np.array_equal(ours.scales, scales)
    real = np.s_[:, :200]
    assert np.array_equal(
        ours.codes.reshape(300, -1)[real], encoding.unpack(codes).reshape(300, -1)[real]
    )
    if not symmetric:
        assert np.array_equal(ours.zeros, encoding.unpack(zeros)[:, :count])


def test_packing_puts_the_first_code_in_the_low_nibble():
    codes = pad(np.array([1, 15, 7], np.uint8), 2)
    assert INT4.pack(codes).tolist() == [0xF1, 0x07]
    assert np.array_equal(INT4.unpack(INT4.pack(codes)), codes)
