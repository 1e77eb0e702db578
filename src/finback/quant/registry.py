"""The encodings that -p names, from the fewest bits to the most."""

from finback.quant.encoding import BF16, FP16, FP32, Encoding
from finback.quant.integer import Integer

INTEGER_BITS = (3, 4, 5, 6, 8)
_ALL = [*map(Integer, INTEGER_BITS), FP16, BF16, FP32]
ENCODINGS: dict[str, Encoding] = {each.precision: each for each in _ALL}
