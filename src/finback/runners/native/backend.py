"""What the native runner supports and needs, and how it is loaded."""

from dataclasses import replace
from functools import partial

from finback import machine
from finback.formats.base import Weights
from finback.formats.cache import CacheFile
from finback.graph.footprint import Footprint, footprint
from finback.graph.graph import Graph
from finback.graph.passes.rotate import RotatedLinear, rotated
from finback.quant.encoding import FP32
from finback.quant.registry import INTEGER_BITS
from finback.runners.backend import GraphBackend, Loaded, kept_pages
from finback.runners.base import Runner
from finback.runners.plan import Plan


class NativeBackend(GraphBackend):
    devices = ("auto", "cpu")
    default_method = "ngram"
    widths = INTEGER_BITS
    has_lookup = True

    def device(self, plan: Plan) -> str:
        return plan.hardware.instruction_set

    def footprint(self, graph: Graph, plan: Plan) -> Footprint:
        size = footprint(graph)
        if not plan.rotates:
            return size
        linears = rotated(graph).of_kind(RotatedLinear)
        vectors = {param for node in linears for param in (node.bias, node.factors) if param}
        return replace(size, weights=size.weights + sum(FP32.size(v.shape) for v in vectors))

    def load(self, plan: Plan, weights: Weights, rank: int, beside: Runner | None) -> Loaded:
        from finback.runners.native.packed import open_packed
        from finback.runners.native.runner import NativeRunner

        assert plan.graph
        graph = rotated(plan.graph) if plan.rotates else plan.graph
        name, variant = plan.checkpoint.name, plan.precision + ("" if plan.recipe else "-stored")
        new_runner = partial(
            NativeRunner,
            vocabulary=plan.vocabulary,
            threads=plan.threads,
            max_rows=plan.options.max_num_batched_tokens,
            page_count=plan.page_count,
        )
        packed = open_packed(CacheFile(name, variant), graph, weights, plan.threads)
        pool = beside.pool if isinstance(beside, NativeRunner) else None
        runner, mtp = new_runner(graph, packed, pool=pool), None
        if plan.mtp:  # in a file of its own, so that turning it on does not repack the model
            file = CacheFile(name, f"{variant}-mtp")
            packed = open_packed(file, plan.mtp, weights, plan.threads, beside=packed)
            mtp = new_runner(plan.mtp, packed, pool=runner.pool, drafts_for=runner)
        if len(nodes := machine.numa_nodes()) > 1 and plan.size.weights < plan.memory:
            runner.place(nodes)
        return Loaded(runner, kept_pages(plan), plan.options.max_num_seqs, mtp)


BACKEND = NativeBackend()
