"""Walks an ONNX graph backwards along its edges, recording each node that is recognised."""

from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from finback.formats.onnx.graph_file import GraphFile, Tensor, attributes

ANY: Any = object()

_CONTRIBUTED = {
    "GatherBlockQuantized",
    "GroupQueryAttention",
    "MatMulNBits",
    "MultiHeadAttention",
    "RotaryEmbedding",
    "SkipSimplifiedLayerNormalization",
}


class NotLiftable(Exception):
    """Raised when an ONNX graph cannot be converted to a model for Finback's own runners."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotLiftable(reason)


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]}"


class Walker:
    def __init__(self, file: GraphFile) -> None:
        self.file = file
        self._nodes = list(file.graph.node)
        self._makers = {
            name: i for i, node in enumerate(self._nodes) for name in node.output if name
        }
        self._understood: set[int] = set()

    def kind(self, value: str) -> str | None:
        """Returns the op_type of the node that outputs `value`, or None if no node does."""
        return self._nodes[self._makers[value]].op_type if value in self._makers else None

    def take(
        self, value: str, kind: str, inputs: int, /, *, output: int | None = 0, **allowed: Any
    ) -> tuple[list[str], dict[str, Any], list[str]]:
        """Matches the node that outputs `value`, and returns its inputs, attributes and outputs.

        The node's op_type must be `kind`, and `inputs` is the most inputs that it may have.
        `allowed` maps each permitted attribute to its permitted values.
        """
        require(value in self._makers, f"{value or 'an input'} comes from no {kind}")
        node = self._nodes[self._makers[value]]
        domain = "com.microsoft" if kind in _CONTRIBUTED else ""
        require(
            (node.op_type, node.domain) == (kind, domain),
            f"{label(node)} stands where a {kind} should",
        )
        require(
            output is None or node.output[output] == value,
            f"another output of {label(node)} is read",
        )
        require(not any(node.input[inputs:]), f"{label(node)} has more inputs than are known")
        form = attributes(node)
        for name, setting in form.items():
            known = name in allowed and (allowed[name] is ANY or setting in allowed[name])
            require(known, f"{label(node)} has {name}={setting}")
        self._understood.add(self._makers[value])
        return [*node.input, *[""] * inputs][:inputs], form, [*node.output, "", "", ""]

    def tensor(self, name: str) -> Tensor:
        if self.kind(name) == "Reshape":  # how a tied embedding shares the output layer's weights
            (data, shape), _, _ = self.take(name, "Reshape", 2)
            proto, source = onnx.TensorProto(), self.tensor(data)
            proto.CopyFrom(source.proto)
            proto.dims[:] = np.empty(source.shape, "V0").reshape(self.constant(shape)).shape
            return Tensor(proto, source.folder)
        require(name in self.file.initializers, f"{name or 'a weight'} is not an initializer")
        return self.file.initializers[name]

    def constant(self, name: str) -> NDArray[Any]:
        if self.kind(name) == "Constant":
            return numpy_helper.to_array(self.take(name, "Constant", 0, value=ANY)[1]["value"])
        tensor = self.tensor(name)
        return tensor.flat().reshape(tensor.shape)

    def ancestors(self, value: str, through: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
        """Returns the nodes and the inputs of the subgraph that computes `value`.

        The subgraph extends backwards only across nodes whose op_type is in `through`.
        """
        found, sources, pending = set[int](), set[str](), [value]
        while pending:
            name = pending.pop()
            if self.kind(name) in through and not self._nodes[self._makers[name]].domain:
                if (index := self._makers[name]) not in found:
                    found.add(index)
                    pending += filter(None, self._nodes[index].input)
            else:
                sources.add(name)
        self._understood |= found
        # Old builders wrote their nodes out of order.
        before = {i: {self._makers.get(name, -1) for name in self._nodes[i].input} for i in found}
        order = TopologicalSorter(before).static_order()
        return [self._nodes[index] for index in order if index in found], sources

    def evaluate(
        self, nodes: list[onnx.NodeProto], wanted: list[str], feeds: Mapping[str, NDArray[Any]]
    ) -> list[NDArray[Any]]:
        from onnx.reference import ReferenceEvaluator

        read = {name for node in nodes for name in node.input} & self.file.initializers.keys()
        known = {name: self.constant(name) for name in read} | dict(feeds)
        inputs, outputs = [
            [helper.make_empty_tensor_value_info(n) for n in names] for names in (known, wanted)
        ]
        opsets = {entry.domain: entry.version for entry in self.file.model.opset_import}
        try:
            graph = helper.make_graph(nodes, "probe", inputs, outputs)
            return list(ReferenceEvaluator(graph, opsets=opsets).run(wanted, known))  # type: ignore[arg-type]
        except Exception as error:
            raise NotLiftable(f"the nodes before {wanted[0]} could not be tried: {error}") from None

    def finish(self) -> None:
        for index, node in enumerate(self._nodes):
            require(
                index in self._understood or node.op_type == "Constant",
                f"{label(node)} is unaccounted for",
            )
