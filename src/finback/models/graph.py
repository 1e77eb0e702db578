"""The few coarse operations that models are made of.

A value is a matrix with one row for each token of the batch. A graph names its weights and holds
none, so it costs nothing to build, measure or rewrite.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

from finback.checkpoint.deepseek import Latent, Routing
from finback.checkpoint.rope import Rope
from finback.quant.encoding import FP32, Encoding

N = TypeVar("N", bound="Node")


class Part(NamedTuple):
    """Where one rank's share lies in its tensor."""

    whole: tuple[int, ...]
    axis: int
    start: int


@dataclass(frozen=True)
class Param:
    """A tensor of the checkpoint, and the encoding in which it is to be used."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding = FP32
    part: Part | None = None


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

    @property
    def matrices(self) -> list[Param]:
        """Those of its params that a precision is about."""
        return []

    def with_params(self, change: Callable[[Param], Param]) -> Self:
        changed = {key: change(v) for key, v in vars(self).items() if isinstance(v, Param)}
        return replace(self, **changed)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Input(Node):
    """Rows that the caller gives, where a graph is a section of a model."""


@dataclass(frozen=True)
class Embed(Node):
    """The table's rows for the batch's tokens. Part of a table gives zeros for the others."""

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

    @property
    def matrices(self) -> list[Param]:
        return [self.weight]


@dataclass(frozen=True)
class Concat(Node):
    """Side by side."""


@dataclass(frozen=True)
class Add(Node):
    pass


@dataclass(frozen=True)
class SwiGLU(Node):
    """silu(gate) * up."""


@dataclass(frozen=True)
class Cached(Node):
    """A node that keeps something of every token, in pages."""

    fp8: bool = field(default=False, kw_only=True)  # as e4m3, clamped and not scaled

    @property
    def cached(self) -> int:
        """Numbers for each token."""
        raise NotImplementedError


@dataclass(frozen=True)
class Attention(Cached):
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

    @property
    def cached(self) -> int:
        return 2 * self.inputs[1].width


@dataclass(frozen=True)
class LatentAttention(Cached):
    """Attention whose keys and values, for all heads, are `up` times one normalised latent.

    The inputs are the queries and the latent. Each head of the first, and the second, ends in a
    part that takes rope. Only the latent is cached, after its norm and rope.
    """

    norm: Param
    up: Param  # [head, key | value, rank]
    latent: Latent
    rope: Rope
    epsilon: float

    @property
    def heads(self) -> int:
        return self.inputs[0].width // (self.latent.plain_size + self.latent.rotary_size)

    @property
    def cached(self) -> int:
        return self.inputs[1].width

    @property
    def matrices(self) -> list[Param]:
        return [self.up]


class Expert(NamedTuple):
    gate: Param
    up: Param
    down: Param


class Wires(NamedTuple):
    """How rows travel to other ranks' experts and back, where not at their own width."""

    fp4_dispatch: bool = False
    fp8_combine: bool = False


@dataclass(frozen=True)
class Experts(Node):
    """The second input, plus the weighted outputs of the MLPs that the first is routed to."""

    router: Param  # always in fp32, since near ties decide
    bias: Param
    routing: Routing
    experts: tuple[Expert, ...] = field(repr=False, hash=False)
    first: int = 0  # a rank may have only some experts, and gives only their part of the sum...
    wires: Wires | None = None  # ...unless it has its own rows, and sends them to the others

    @property
    def matrices(self) -> list[Param]:
        return [param for expert in self.experts for param in expert]

    @property
    def params(self) -> list[Param]:
        return [self.router, self.bias, *self.matrices]

    def with_params(self, change: Callable[[Param], Param]) -> Self:
        experts = tuple(Expert(*map(change, expert)) for expert in self.experts)
        return replace(super().with_params(change), experts=experts)


@dataclass(frozen=True)
class AllReduce(Node):
    """The sum over all ranks."""


@dataclass(frozen=True)
class AllGather(Node):
    """All ranks' columns, side by side."""


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in an order in which they can run
    outputs: Mapping[str, Value]

    def of_kind(self, kind: type[N]) -> Iterator[N]:
        return (node for node in self.nodes if isinstance(node, kind))

    def rewritten(self, change: Callable[[Node], Node]) -> "Graph":
        return Graph(tuple(map(change, self.nodes)), self.outputs)

    def with_states(self) -> "Graph":
        """Also outputs what the output layer reads, for every row, which an MTP layer goes by."""
        head = next(node for node in self.nodes if node.out == self.outputs["logits"])
        return Graph(self.nodes, {**self.outputs, "states": head.inputs[0]})

    def joined(self, other: "Graph | None") -> "Graph":
        """With the nodes that only the other has: for counting and fetching, not for running."""
        own = {node.out for node in self.nodes}
        more = (node for node in (other.nodes if other else ()) if node.out not in own)
        return Graph((*self.nodes, *more), self.outputs)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that the graph asks of a checkpoint."""
        params = (param for node in self.nodes for param in node.params)
        return {param.name: param.part.whole if param.part else param.shape for param in params}


class Builder:
    """Collects nodes. One that has weights is named after their module in the checkpoint."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def input(self, name: str, width: int) -> Value:
        return self._add(Input(Value(name, width), ()))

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

    def concat(self, name: str, a: Value, b: Value) -> Value:
        return self._add(Concat(Value(name, a.width + b.width), (a, b)))

    def swiglu(self, name: str, gate: Value, up: Value) -> Value:
        return self._add(SwiGLU(Value(name, up.width), (gate, up)))

    def mlp(self, name: str, x: Value, width: int, *, bias: bool = False) -> Value:
        gate, up = (self.linear(f"{name}.{p}_proj", x, width, bias=bias) for p in ("gate", "up"))
        hidden = self.swiglu(f"{name}.act_fn", gate, up)
        return self.linear(f"{name}.down_proj", hidden, x.width, bias=bias)

    def experts(self, name: str, x: Value, shared: Value, routing: Routing, width: int) -> Value:
        def expert(index: int) -> Expert:
            shapes = {"gate": (width, x.width), "up": (width, x.width), "down": (x.width, width)}
            return Expert(
                *(Param(f"{name}.experts.{index}.{p}_proj.weight", s) for p, s in shapes.items())
            )

        router = Param(f"{name}.gate.weight", (routing.experts, x.width))
        bias = Param(f"{name}.gate.e_score_correction_bias", (routing.experts,))
        experts = tuple(map(expert, range(routing.experts)))
        return self._add(Experts(Value(name, x.width), (x, shared), router, bias, routing, experts))

    def latent_attention(
        self, name: str, q: Value, kv: Value, latent: Latent, rope: Rope, epsilon: float
    ) -> Value:
        heads = q.width // (latent.plain_size + latent.rotary_size)
        norm = Param(f"{name}.kv_a_layernorm.weight", (latent.rank,))
        rows = heads * (latent.plain_size + latent.value_size)
        up = Param(f"{name}.kv_b_proj.weight", (rows, latent.rank))
        out = Value(name, heads * latent.value_size)
        return self._add(LatentAttention(out, (q, kv), norm, up, latent, rope, epsilon))

    def attention(
        self, name: str, q: Value, k: Value, v: Value, head_size: int, rope: Rope
    ) -> Value:
        return self._add(Attention(Value(name, q.width), (q, k, v), head_size, rope))

    def finish(self, **outputs: Value) -> Graph:
        return Graph(tuple(self._nodes), outputs)

    def _add(self, node: Node) -> Value:
        self._nodes.append(node)
        return node.out
