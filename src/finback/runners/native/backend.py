"""What the native runner supports and needs, and how it is loaded."""

from functools import partial

from finback.formats.base import Weights
from finback.formats.cache import CacheFile
from finback.graph.footprint import Footprint, footprint
from finback.graph.graph import Graph
from finback.runners.backend import GraphBackend, Loaded, kept_pages
from finback.runners.base import Runner
from finback.runners.plan import Plan


class NativeBackend(GraphBackend):
    devices = ("auto", "cpu")
    default_method = "ngram"

    def device(self, plan: Plan) -> str:
        return plan.hardware.instruction_set

    def footprint(self, graph: Graph, plan: Plan) -> Footprint:
        return footprint(graph)

    def load(self, plan: Plan, weights: Weights, rank: int, beside: Runner | None) -> Loaded:
        from finback.runners.native.packed import open_packed
        from finback.runners.native.runner import NativeRunner

        assert plan.graph
        name, variant = plan.checkpoint.name, plan.precision + ("" if plan.recipe else "-stored")
        new_runner = partial(
            NativeRunner,
            vocabulary=plan.vocabulary,
            threads=plan.threads,
            max_rows=plan.options.max_num_batched_tokens,
            page_count=plan.page_count,
        )
        packed = open_packed(CacheFile(name, variant), plan.graph, weights, plan.threads)
        pool = beside.pool if isinstance(beside, NativeRunner) else None
        runner, mtp = new_runner(plan.graph, packed, pool=pool), None
        if plan.mtp:  # in a file of its own, so that turning it on does not repack the model
            file = CacheFile(name, f"{variant}-mtp")
            packed = open_packed(file, plan.mtp, weights, plan.threads, beside=packed)
            mtp = new_runner(plan.mtp, packed, pool=runner.pool, drafts_for=runner)
        return Loaded(runner, kept_pages(plan), plan.options.max_num_seqs, mtp)


BACKEND = NativeBackend()
