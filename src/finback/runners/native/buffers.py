"""Assigns buffers to the activations of a graph."""

from collections import defaultdict
from collections.abc import Iterator

from finback.graph.graph import Graph
from finback.graph.ops import Value
from finback.graph.passes.fuse import GatedMatmul, Matmul, SelectRows
from finback.runners.activations import Buffer, Form
from finback.runners.native.fusion import reads

Buffers = dict[Value, Buffer]


def allocate(graph: Graph, rows: int) -> Iterator[tuple[Buffers, Buffers]]:
    """Yields, for each step, the buffers that it reads and those that it writes.

    A buffer is reused once its value is dead, so all layers share a few that stay in the CPU's
    caches. The buffers of the graph's outputs hold floats, and stay valid after the pass.
    """
    live: Buffers = {}
    free: defaultdict[Form, list[Buffer]] = defaultdict(list)
    for node, forms, dead in zip(graph.nodes, _forms(graph), graph.last_reads(), strict=True):
        inputs = {value: live[value] for value in node.inputs}
        outputs = {v: free[f].pop() if free[f] else Buffer(f, rows) for v, f in forms.items()}
        yield inputs, outputs
        for value in () if isinstance(node, SelectRows) else dead:  # a runner may want all rows
            free[inputs[value].form].append(live.pop(value))
        live |= outputs


def _forms(graph: Graph) -> list[dict[Value, Form]]:
    """Returns, for each step, whether each output is stored as floats, int8 blocks or both.

    Only a matmul can skip writing floats.
    """
    as_blocks: dict[Value, set[bool]] = {value: {False} for value in graph.outputs.values()}
    found: list[dict[Value, Form]] = []
    for node in reversed(graph.nodes):
        found.append({})
        for value in node.outputs:
            ways = as_blocks.pop(value, {False})
            floats = False in ways or not isinstance(node, Matmul | GatedMatmul)
            found[-1][value] = Form(value.width, floats, True in ways)
        for value, quantized in reads(node):
            as_blocks.setdefault(value, set()).add(quantized)
    return found[::-1]
