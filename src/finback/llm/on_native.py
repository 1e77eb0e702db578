"""Deploying on the native runner."""

import logging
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
from finback.llm.sizing import Sizer
from finback.models.graph import Graph
from finback.models.precision import Recipe
from finback.params import LoadOptions
from finback.runners.native.packed import open_packed
from finback.runners.native.runner import NativeRunner
from finback.storage import format_size

log = logging.getLogger(__name__)

_PAGE = NativeRunner.page_size


def deploy(model: Model, recipe: Recipe | None, options: LoadOptions) -> Deployment:
    sizer, memory = Sizer(model.checkpoint, options), machine.available_memory()
    if recipe and not Recipe.chosen(model.options):
        recipe = sizer.usual_recipe()
    graph, precision, size = sizer.fitting(recipe, memory)
    if size.weights + size.beside > memory:
        log.warning(
            "The weights take %s, and %s of memory is available. Experts will be read from disk "
            "as they are needed, which is slow.",
            *map(format_size, (size.weights, memory)),
        )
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
