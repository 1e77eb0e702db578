"""Splits a graph into its attention and MLP blocks, and runs one block over calibration text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from finback import _core, machine
from finback._core import PANEL
from finback.formats.base import Weights
from finback.graph.graph import Graph
from finback.graph.ops import Add, Cached, Embed, Input, Linear, Node, Value
from finback.graph.passes.precision import Recipe, with_precision
from finback.quant.encoding import FP32, Encoding, Floats, to_floats
from finback.runners.memory import commit
from finback.runners.native.lowering import Program
from finback.runners.native.packed import pack_in_memory


def sections(graph: Graph) -> Iterator[Graph]:
    """Yields each attention or MLP block as a graph that also outputs its linear layers' inputs."""
    x, nodes, live = graph.nodes[0].out, list[Node](), {graph.nodes[0].out}
    for node, dead in zip(graph.nodes[1:], graph.last_reads()[1:], strict=True):
        nodes.append(node)
        live = live - dead | {node.out}
        if isinstance(node, Add) and len(live) == 1:
            read = {n.inputs[0].name: n.inputs[0] for n in nodes if isinstance(n, Linear)}
            yield Graph((Input(x, ()), *nodes), {**read, "result": node.out})
            x, nodes = node.out, []


def last_section(graph: Graph) -> Graph:
    """Returns the graph from the last block's output to the output layer's input."""
    cut = max(index for index, node in enumerate(graph.nodes) if isinstance(node, Add))
    [read] = graph.head.inputs
    nodes = (Input(graph.nodes[cut].out, ()), *graph.nodes[cut + 1 : -1])
    return Graph(nodes, {read.name: read, "result": read})


def embed(graph: Graph, weights: Weights, tokens: Sequence[int]) -> Floats:
    table = weights[next(graph.of_kind(Embed)).table.name]
    rows = {token: to_floats(table.rows(token, token + 1))[0] for token in set(tokens)}
    return np.stack([rows[token] for token in tokens])


def run(
    section: Graph,
    weights: Weights,
    x: Floats,
    lengths: Sequence[int],
    threads: int,
    floats: Encoding = FP32,
) -> dict[Value, Floats]:
    """Runs a section unquantised, with its matrices in `floats`, and returns its fp32 outputs.

    `x` holds the input rows of consecutive sequences with these `lengths`.
    """
    exact = with_precision(section, Recipe(floats)).rewritten(
        lambda node: replace(node, dtype=None) if isinstance(node, Cached) else node
    )
    arrays = pack_in_memory(exact, weights, threads)
    rows, kept = max(lengths), list(section.outputs.values())
    pages = np.arange(-(-rows // PANEL), dtype=np.int32)
    plan = _core.Plan(_core.Pool(threads), machine.instruction_set(), rows)
    program = Program(exact, arrays, plan, max_rows=rows, page_count=len(pages))
    for cache in program.caches[0]:
        commit(cache)
    outputs = {value: np.empty((len(x), value.width), np.float32) for value in kept}
    start = 0
    for length in lengths:
        program.inputs[exact.nodes[0].out][:length] = x[start : start + length]
        every = np.arange(length, dtype=np.int32)
        row_starts, page_starts = (np.array([0, end], np.int32) for end in (length, len(pages)))
        plan.run(every, every, row_starts, [pages], page_starts, every)
        for value, output in outputs.items():
            output[start : start + length] = program.buffers[value].rows[:length]
        start += length
    return outputs
