"""The few coarse operations that models are made of.

A value is a matrix with one row for each token of the batch. A graph names its weights and holds
none, so it costs nothing to build, measure or rewrite.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from finback.checkpoint.rope import Rope
from finback.quant.encoding import FP32, Encoding

N = TypeVar("N", bound="Node")


@dataclass(frozen=True)
class Param:
    """A tensor of the checkpoint, and the encoding in which it is to be used."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding = FP32


@dataclass(frozen=True)
class Value:
    name: str
    width: int


@dataclass(frozen=True)
class Node:
    out: Value
    inputs: tuple[Value, ...]

    @property
    def params(self) -> list[Param]:
        return [value for value in vars(self).values() if isinstance(value, Param)]


@dataclass(frozen=True)
class Input(Node):
    """Rows that the caller gives, where a graph is a section of a model."""


@dataclass(frozen=True)
class Embed(Node):
    """The table's rows for the batch's tokens."""

    table: Param


@dataclass(frozen=True)
class Norm(Node):
    """RMS norm, over each run of as many columns as the weight has."""

    weight: Param
    epsilon: float


@dataclass(frozen=True)
class Linear(Node):
    weight: Param  # [out, in]
    bias: Param | None
    # An output layer may come twice: a runner scores with `weight`, and its best rows with this.
    finer: Param | None = None


@dataclass(frozen=True)
class Add(Node):
    pass


@dataclass(frozen=True)
class SwiGLU(Node):
    """silu(gate) * up."""


@dataclass(frozen=True)
class Attention(Node):
    """Rope on the queries and keys, then causal attention over this node's cache."""

    head_size: int
    rope: Rope

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].width // self.head_size

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in an order in which they can run
    outputs: Mapping[str, Value]

    def of_kind(self, kind: type[N]) -> Iterator[N]:
        return (node for node in self.nodes if isinstance(node, kind))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that the graph asks of a checkpoint."""
        return {param.name: param.shape for node in self.nodes for param in node.params}


class Builder:
    """Collects nodes. One that has weights is named after their module in the checkpoint."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def embed(self, name: str, rows: int, width: int) -> Value:
        return self._add(Embed(Value(name, width), (), Param(f"{name}.weight", (rows, width))))

    def norm(self, name: str, x: Value, epsilon: float, size: int | None = None) -> Value:
        weight = Param(f"{name}.weight", (size or x.width,))
        return self._add(Norm(Value(name, x.width), (x,), weight, epsilon))

    def linear(
        self, name: str, x: Value, width: int, *, bias: bool = False, tied_to: str | None = None
    ) -> Value:
        weight = Param(f"{tied_to or name}.weight", (width, x.width))
        offsets = Param(f"{name}.bias", (width,)) if bias else None
        return self._add(Linear(Value(name, width), (x,), weight, offsets))

    def add(self, name: str, a: Value, b: Value) -> Value:
        return self._add(Add(Value(name, a.width), (a, b)))

    def swiglu(self, name: str, gate: Value, up: Value) -> Value:
        return self._add(SwiGLU(Value(name, up.width), (gate, up)))

    def attention(
        self, name: str, q: Value, k: Value, v: Value, head_size: int, rope: Rope
    ) -> Value:
        return self._add(Attention(Value(name, q.width), (q, k, v), head_size, rope))

    def finish(self, **outputs: Value) -> Graph:
        return Graph(tuple(self._nodes), outputs)

    def _add(self, node: Node) -> Value:
        self._nodes.append(node)
        return node.out
