"""Deploying on the native runner."""

import logging
from functools import partial

from finback import machine
from finback.checkpoint.cache import CacheFile
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.llm import deployment
from finback.llm.deployment import Deployment, Started
from finback.llm.model import Model
from finback.llm.quantizing import prepared_weights
from finback.llm.sizing import Sizer
from finback.params import LoadOptions
from finback.runners.native.packed import open_packed
from finback.runners.native.runner import NativeRunner
from finback.storage import format_size

log = logging.getLogger(__name__)

_PAGE = NativeRunner.page_size


def deploy(model: Model, options: LoadOptions, reserved: int = 0) -> Deployment:
    sizer, memory = Sizer(model.checkpoint, options), machine.available_memory() - reserved
    recipe = model.recipe and sizer.recipe
    sized = sizer.fitting(recipe, memory)
    graph, precision, size = sized.graph, sized.precision, sized.size
    if size.weights + size.beside > memory:
        log.warning(
            "The weights take %s, and %s of memory is available. Experts will be read from disk "
            "as they are needed, which is slow.",
            *map(format_size, (size.weights, memory)),
        )
    pages, context = deployment.pages_and_context(model, options, size, memory, _PAGE)

    def start(beside: Started | None) -> Started:
        weights = prepared_weights(model, sized.joined, sized.weights)
        variant = precision if recipe else f"{precision}-stored"
        pool = beside.runner.pool if beside and isinstance(beside.runner, NativeRunner) else None
        new_runner = partial(
            NativeRunner,
            vocabulary=model.vocabulary,
            threads=model.threads,
            max_rows=options.max_num_batched_tokens,
            page_count=pages,
        )
        packed = open_packed(
            CacheFile(model.checkpoint.name, variant), graph, weights, model.threads
        )
        runner, mtp = new_runner(graph, packed, pool=pool), None
        if sized.mtp:  # in a file of its own, so that turning it on does not repack the model
            file = CacheFile(model.checkpoint.name, f"{variant}-mtp")
            packed = open_packed(file, sized.mtp, weights, model.threads, beside=packed)
            mtp = new_runner(sized.mtp, packed, pool=runner.pool, drafts_for=runner)
        machine.release_free_memory()
        keep = deployment.kept_pages(options, size, _PAGE)
        cache = PagePool(pages, _PAGE, keep, reuse=options.enable_prefix_caching)
        return Started(runner, Scheduler(cache, runner.max_rows, options.max_num_seqs), mtp)

    return Deployment(
        runner="native",
        backend=machine.instruction_set(),
        precision=precision,
        threads=model.threads,
        context=context,
        page_size=_PAGE,
        page_count=pages,
        size=size,
        graph=graph,
        start=start,
    )
