"""Gives Triton's interpreter correct bf16 arithmetic, so that a CPU can test the GPU's default.

The interpreter holds a bf16 value as its 16 bits in a uint16, and adds and multiplies those as
integers. Here each operation widens to fp32 and rounds its result to nearest, as a GPU does.
"""

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bf16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value):
    if not _is_bf16(value):
        return value
    return TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounded(data):
    return TensorHandle(np.asarray(data).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _arithmetic(original):
    def in_fp32(builder, *operands):
        result = original(builder, *map(_widened, operands))
        is_number = _is_bf16(operands[0]) and result.data.dtype != bool
        return _rounded(result.data) if is_number else result

    return in_fp32


def _conversion(original):
    def through_fp32(builder, source, target, *rounding):
        if target.scalar != tl.bfloat16:
            return original(builder, _widened(source), target, *rounding)
        return _rounded(original(builder, source, tl.float32, *rounding).data)

    return through_fp32


def fix_bf16(monkeypatch):
    def wrap(wrapper, *names):
        for name in names:
            monkeypatch.setattr(
                InterpreterBuilder, name, wrapper(getattr(InterpreterBuilder, name))
            )

    wrap(_arithmetic, "binary_op", "unary_op", "create_fma")
    wrap(_conversion, "cast_impl", "create_fp_to_fp")
    wrap(lambda dot: lambda builder, *given: dot(builder, *map(_widened, given)), "create_dot")
    constant = lambda _, value: _rounded([value])  # noqa: E731
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", constant, raising=False)
