"""The options of `finback build`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from finback.params.rules import (
    FLAG,
    NAMES,
    Options,
    Rule,
    integer,
    option,
)

_ONNX_NAME = Rule(
    "a file's name that ends in .onnx",
    lambda x: isinstance(x, str) and bool(re.fullmatch(r"\w[\w. -]*\.onnx", x)),
)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(Options):
    """How an ONNX folder is laid out."""

    pipeline: bool = option(FLAG, "Write the four stages that NPU tools start from.", False)
    filename: str = option(_ONNX_NAME, "The graph's file.", "model.onnx")
    accuracy_level: int | None = option(
        integer(0, 4), "MatMulNBits' attribute. Default: 4 (int8 activations) on a CPU, else 0."
    )
    quantize_embedding: bool | None = option(FLAG, "Store the embedding at 8 bits.")
    nodes_to_exclude: Sequence[str] | None = option(
        NAMES, "A product to leave unquantised, such as /lm_head/MatMul."
    )
    prune_lm_head: bool = option(FLAG, "Give logits for the last position only.", False)
    include_hidden_states: bool = option(FLAG, "Also output the last hidden states.", False)
    num_hidden_layers: int | None = option(integer(1), "Keep only the first layers, for tests.")
    enable_cuda_graph: bool = option(FLAG, "Have GenAI replay CUDA graphs.", False)
    self_check: bool = option(FLAG, "Run the folder once, if onnxruntime is installed.", True)
