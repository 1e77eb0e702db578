"""When a value's memory can be used again."""

from finback.graph.graph import Graph
from finback.graph.ops import Value


def last_reads(graph: Graph) -> list[set[Value]]:
    """For each node, those of its inputs that nothing reads afterwards."""
    live, found = set(graph.outputs.values()), list[set[Value]]()
    for node in reversed(graph.nodes):
        live.difference_update(node.outputs)
        found.append(set(node.inputs) - live)
        live.update(node.inputs)
    return found[::-1]
