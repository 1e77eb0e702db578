"""What the native runner supports and needs, and how it is loaded."""

from dataclasses import replace
from functools import partial

from finback import machine, progress
from finback.formats.base import Weights
from finback.formats.cache import CacheFile
from finback.graph.footprint import Footprint, footprint
from finback.graph.graph import Graph
from finback.graph.ops import Input
from finback.graph.passes.rotate import RotatedLinear, rotated
from finback.quant.encoding import FP32
from finback.quant.registry import INTEGER_BITS
from finback.runners.backend import GraphBackend, Loaded, kept_pages, memory_for
from finback.runners.plan import Plan


class NativeBackend(GraphBackend):
    devices = ("auto", "cpu")
    default_method = "ngram"
    widths = INTEGER_BITS
    has_lookup = has_records = True

    def device(self, plan: Plan) -> str:
        return plan.hardware.instruction_set

    def footprint(self, graph: Graph, plan: Plan) -> Footprint:
        size = footprint(graph)
        if _keeps_records(plan):
            # Replicas would each need a copy in memory, where they can share one file.
            held = replace(size, mapped=False)
            alone = plan.options.data_parallel_size == 1
            return held if alone and held.fits(memory_for(held, plan)) else size
        if not plan.rotates:
            return size
        linears = rotated(graph).of_kind(RotatedLinear)
        vectors = {param for node in linears for param in (node.bias, node.factors) if param}
        return replace(size, weights=size.weights + sum(FP32.size(v.shape) for v in vectors))

    def load(self, plan: Plan, weights: Weights, rank: int) -> Loaded:
        from finback.runners.native.packed import open_packed, pack_in_memory
        from finback.runners.native.runner import NativeRunner

        assert plan.graph
        graph, embedding = rotated(plan.graph) if plan.rotates else plan.graph, None
        if _keeps_records(plan):  # its rows are read from the file, and never packed
            embed, *rest = graph.nodes
            embedding = weights[embed.params[0].name]
            graph = graph.with_nodes([Input(embed.out, ()), *rest])
        name, variant = plan.checkpoint.name, plan.precision + ("" if plan.recipe else "-stored")
        new_runner = partial(
            NativeRunner,
            vocabulary=plan.vocabulary,
            threads=plan.threads,
            max_rows=plan.max_rows,
            page_count=plan.page_count,
            window_page_count=plan.window_page_count,
        )
        mtp = None
        if plan.size.mapped:
            packed = open_packed(CacheFile(name, variant), graph, weights, plan.threads)
            runner = new_runner(graph, packed, embedding=embedding)
        else:
            with progress.track("Loading", plan.size.weights) as advance:
                arrays = pack_in_memory(graph, weights, plan.threads, advance)
            runner = new_runner(graph, arrays, embedding=embedding)
        if plan.mtp:  # in a file of its own, so that turning it on does not repack the model
            file = CacheFile(name, f"{variant}-mtp")
            packed = open_packed(file, plan.mtp, weights, plan.threads, beside=packed)
            mtp = new_runner(plan.mtp, packed, drafts_for=runner)
        if len(nodes := machine.numa_nodes()) > 1 and plan.size.weights < plan.memory:
            runner.place(nodes)
        return Loaded(runner, kept_pages(plan), plan.max_sequences, mtp, plan.window_page_count)


def _keeps_records(plan: Plan) -> bool:
    return plan.checkpoint.format == "gguf" and plan.recipe is None


BACKEND = NativeBackend()
