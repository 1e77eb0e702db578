"""Choosing an encoding for each weight of a finished graph."""

from dataclasses import replace

from finback.models.graph import Embed, Graph, Linear, Node, Param
from finback.params import Precision
from finback.quant.encoding import INT4, INT8, Encoding

# Small under grouped attention, and the cause of over a quarter of what 4 bits lose.
_SENSITIVE = ("k_proj", "v_proj")


def with_precision(graph: Graph, precision: Precision) -> Graph:
    encoding = Encoding(precision)
    careful = INT8 if encoding == INT4 else encoding

    def choose(node: Node) -> Node:
        if isinstance(node, Embed):
            return replace(node, table=_encoded(node.table, careful))
        if not isinstance(node, Linear):
            return node
        if node.out.name.endswith(_SENSITIVE):
            return replace(node, weight=_encoded(node.weight, careful))
        refined = node.out == graph.outputs.get("logits") and careful != encoding
        finer = _encoded(node.weight, careful) if refined else None
        return replace(node, weight=_encoded(node.weight, encoding), finer=finer)

    return replace(graph, nodes=tuple(map(choose, graph.nodes)))


def _encoded(param: Param, encoding: Encoding) -> Param:
    return replace(param, encoding=encoding)
