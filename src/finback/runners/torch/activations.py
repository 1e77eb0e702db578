"""The type of the torch runner's activations and cache."""

from finback.graph.graph import Graph
from finback.graph.passes import precision
from finback.quant.encoding import BF16, FP16, Encoding
from finback.runners.plan import Plan


def activations(plan: Plan, graph: Graph) -> Encoding:
    """Returns the floating-point type to use for activations.

    On a GPU, a quantised model that was trained in bf16 keeps bf16 unless fp16 was asked for, since
    DeepSeek-R1 overflows fp16.
    """
    floats, asked = precision.float_encoding(graph), plan.options.precision
    is_open = asked != "fp16" and precision.main_encoding(graph).quantized
    keeps_range = plan.gpu and is_open and plan.model.floats == BF16
    return BF16 if floats == FP16 and keeps_range else floats
