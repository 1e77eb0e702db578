"""A model's graph. It names its weights but holds none, so it is cheap to build and rewrite."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from finback.graph.ops import Node, Value

N = TypeVar("N", bound=Node)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in topological order
    outputs: Mapping[str, Value]

    def of_kind(self, kind: type[N]) -> Iterator[N]:
        return (node for node in self.nodes if isinstance(node, kind))

    @property
    def head(self) -> Node:
        """The node that outputs the logits."""
        return next(node for node in self.nodes if self.outputs["logits"] in node.outputs)

    @property
    def readers(self) -> Counter[Value]:
        """The number of uses of each value. Being an output of the graph counts as one use."""
        read = Counter(value for node in self.nodes for value in node.inputs)
        return read + Counter(self.outputs.values())

    def last_reads(self) -> list[set[Value]]:
        """Returns, for each node, the inputs that no later node reads, so memory can be reused."""
        live, found = set(self.outputs.values()), list[set[Value]]()
        for node in reversed(self.nodes):
            live.difference_update(node.outputs)
            found.append(set(node.inputs) - live)
            live.update(node.inputs)
        return found[::-1]

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return Graph(tuple(nodes), self.outputs)

    def rewritten(self, change: Callable[[Node], Node]) -> "Graph":
        return self.with_nodes(map(change, self.nodes))

    def with_states(self) -> "Graph":
        """Returns a graph that also outputs each token's final hidden state, for an MTP layer."""
        return Graph(self.nodes, {**self.outputs, "states": self.head.inputs[0]})

    def joined(self, other: "Graph | None") -> "Graph":
        """Returns the union of two graphs' nodes, to list their weights. It cannot be run."""
        own = {node.out for node in self.nodes}
        more = (node for node in (other.nodes if other else ()) if node.out not in own)
        return self.with_nodes((*self.nodes, *more))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor that the graph needs from a checkpoint."""
        params = (param for node in self.nodes for param in node.params)
        return {param.name: param.part.whole if param.part else param.shape for param in params}
