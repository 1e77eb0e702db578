"""Widening e4m3 and e2m1 codes, and the reads and writes of a cache that may hold e4m3.

A code's bits, moved to their places in an fp16, make a float that is a fixed power of two too
small. That holds for subnormal codes too, and needs nothing of the card.
"""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes):
    """In fp32: by the card's own conversion, unless the codes come as plain bytes."""
    if codes.dtype == tl.uint8:
        halves = (codes.to(tl.int32) << 24 >> 17 & 0xBF80).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def from_e2m1(words):
    """The code in the top four bits of each int32, in fp32, and 2**14 times too small."""
    return (words >> 19 & 0x8E00).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e8m0(exponents):
    """The scales for what `from_e2m1` gives."""
    return (tl.minimum(exponents.to(tl.int32) + 14, 255) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(values):
    """The nearest e4m3fn codes, ties to even, clamped, and with 0 for -0. It is done by hand, as
    cards differ in their e4m3 and in what they do past its range."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (127 - 7 << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # there a float's step is 2**-9
    codes = tl.where(size < 2.0**-6, subnormal, normal)
    return tl.where((values < 0) & (codes > 0), codes | 0x80, codes).to(tl.uint8)


@triton.jit
def write_cache(places, values, mask):
    if places.dtype.element_ty.primitive_bitwidth == 8:
        tl.store(places, to_e4m3(values).to(places.dtype.element_ty, bitcast=True), mask)
    else:
        tl.store(places, values, mask)


@triton.jit
def read_cache(places, mask, dtype: tl.constexpr):
    values = tl.load(places, mask, 0.0)
    if places.dtype.element_ty == tl.float8e4b8:  # e4m3fnuz, to which a code is worth half
        values = from_e4m3(values) * 2
    elif places.dtype.element_ty.primitive_bitwidth == 8:
        values = from_e4m3(values)
    return values.to(dtype)
