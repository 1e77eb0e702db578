"""Deploying on the native runner."""

from collections.abc import Callable

from finback import machine
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.engine.engine import Engine
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.llm import deployment
from finback.llm.deployment import Deployment
from finback.llm.model import Model
from finback.models.footprint import footprint
from finback.models.graph import Graph
from finback.models.precision import Recipe
from finback.params import LoadOptions
from finback.runners.native.packed import open_packed
from finback.runners.native.runner import NativeRunner

_PAGE = NativeRunner.page_size


def deploy(model: Model, recipe: Recipe | None, options: LoadOptions) -> Deployment:
    graph, precision = deployment.encoded_graph(model, recipe)
    size, memory = footprint(graph), machine.available_memory()
    if not size.fits(memory):
        advice = deployment.what_would_fit(model, footprint, memory)
        raise deployment.too_large(model, precision, size, memory, advice)
    pages, context = deployment.pages_and_context(model, options, size, memory, _PAGE)

    def start(weights_for: Callable[[Graph], Weights]) -> Engine:
        file = CacheFile(model.checkpoint.name, precision if recipe else f"{precision}-stored")
        runner = NativeRunner(
            graph,
            open_packed(file, graph, weights_for(graph), model.threads),
            vocabulary=model.vocabulary,
            threads=model.threads,
            max_rows=options.max_num_batched_tokens,
            page_count=pages,
        )
        machine.release_free_memory()
        keep = deployment.kept_pages(options, size, _PAGE)
        pool = PagePool(pages, _PAGE, keep, reuse=options.enable_prefix_caching)
        return Engine(runner, Scheduler(pool, runner.max_rows, options.max_num_seqs))

    return Deployment(
        runner="native",
        backend=machine.instruction_set(),
        precision=precision,
        threads=model.threads,
        context=context,
        page_count=pages,
        size=size,
        graph=graph,
        start=start,
    )
