"""The encodings that -p names."""

from finback.quant.encoding import BF16, FP16, FP32, Encoding
from finback.quant.integer import INT4, INT8

ENCODINGS: dict[str, Encoding] = {each.precision: each for each in (INT4, INT8, FP16, BF16, FP32)}
