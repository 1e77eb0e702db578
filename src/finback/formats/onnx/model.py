"""The graphs and settings with which ONNX Runtime runs an ONNX folder."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx

from finback.formats.base import Checkpoint
from finback.formats.onnx.graph_file import GraphFile, Tensor, attributes
from finback.formats.onnx.settings import Settings
from finback.formats.onnx.variants import Variant
from finback.options.loading import Precision


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class OnnxModel:
    settings: Settings
    graphs: Mapping[str, GraphFile]  # by file name
    size: int  # bytes of all its files
    variant: Variant
    cache: CacheShape

    @property
    def cache_type(self) -> np.dtype[Any]:
        keys = self.settings.names["past_key_names"].replace("%d", "0")
        return next(g.inputs[keys].dtype for g in self.graphs.values() if keys in g.inputs)

    @cached_property
    def precision(self) -> Precision:
        """The precision in which most of the matmul weights' bytes are stored."""
        sizes = Counter[Precision]()
        for graph in self.graphs.values():
            for node in graph.graph.node:
                name = node.input[1] if "MatMul" in node.op_type and len(node.input) > 1 else ""
                if weight := graph.initializers.get(name):
                    sizes[_precision(node, weight)] += weight.size
        return max(sizes, key=sizes.__getitem__, default=self.variant.precision or "fp32")


@dataclass(frozen=True, kw_only=True)
class OnnxCheckpoint(Checkpoint):
    onnx: OnnxModel


def onnx_model(checkpoint: Checkpoint) -> OnnxModel:
    assert isinstance(checkpoint, OnnxCheckpoint)
    return checkpoint.onnx


def _precision(projection: onnx.NodeProto, weight: Tensor) -> Precision:
    nibbles = "Bnb4" in projection.op_type or attributes(projection).get("bits") == 4
    return weight.floats or ("int4" if nibbles else "int8")
