"""Deploying on the torch runner."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from finback import machine
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.checkpoint.codes import quantized_once
from finback.engine.engine import Engine
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError
from finback.llm import deployment
from finback.llm.deployment import Deployment
from finback.llm.model import Model
from finback.models.footprint import Footprint, footprint
from finback.models.graph import Embed, Graph, Linear
from finback.models.precision import Recipe, with_one_output_layer
from finback.params import LoadOptions
from finback.quant.encoding import Encoding
from finback.runners.torch.device import open_device
from finback.runners.torch.runner import TorchRunner

log = logging.getLogger(__name__)

_PAGE = TorchRunner.page_size
_UTILIZATION = 0.9


def deploy(model: Model, options: LoadOptions, *, gpu: bool) -> Deployment:
    device, checkpoint, recipe = open_device(gpu=gpu), model.checkpoint, model.recipe
    if gpu and recipe and not model.chose_precision:
        recipe = Recipe(Encoding(checkpoint.floats))
    if gpu and not device.kernels:
        log.warning("Triton is missing or has no support for %s, so it runs slowly.", device.name)
    graph, precision = deployment.encoded_graph(model, recipe)
    graph = with_one_output_layer(graph)
    share = options.gpu_memory_utilization or _UTILIZATION

    def measure(graph: Graph) -> Footprint:
        return _footprint(with_one_output_layer(graph), options)

    size, memory = measure(graph), device.room(share) if gpu else machine.available_memory()
    if not size.fits(memory):
        advice = deployment.what_would_fit(model, measure, memory)
        if gpu and size.fits(device.room(1)):
            advice += " A higher --gpu-memory-utilization would hold it as it is."
        elif gpu:
            advice += " -e cpu runs it on the CPU."
        raise deployment.too_large(model, precision, size, memory, advice, gpu=gpu)
    pages, context = deployment.pages_and_context(model, options, size, memory, _PAGE)

    def start(weights_for: Callable[[Graph], Weights]) -> Engine:
        weights = weights_for(graph)
        if recipe and recipe.quantizer == "search" and options.load_format != "dummy":
            params = [param for node in graph.nodes for param in node.params]
            wanted = {(param.name, param.encoding) for param in params}
            file = CacheFile(checkpoint.name, f"{precision}-torch")
            weights = quantized_once(file, weights, wanted, model.threads)
        try:
            runner = load(weights)
        except torch.OutOfMemoryError:
            raise FinbackError(
                f"{device.name} ran out of memory while {checkpoint.name} was loading. Free some, "
                "or lower --gpu-memory-utilization or --max-num-batched-tokens."
            ) from None
        machine.release_free_memory()
        keep = runner.page_count if gpu else deployment.kept_pages(options, size, _PAGE)
        pool = PagePool(runner.page_count, _PAGE, keep, reuse=options.enable_prefix_caching)
        return Engine(runner, Scheduler(pool, runner.max_rows, options.max_num_seqs))

    def load(weights: Weights) -> TorchRunner:
        if not gpu:
            torch.set_num_threads(model.threads)
        runner = TorchRunner(
            graph,
            weights,
            device,
            vocabulary=model.vocabulary,
            threads=model.threads,
            context=context,
            max_rows=options.max_num_batched_tokens,
            max_sequences=options.max_num_seqs,
            eager=options.enforce_eager,
        )
        count = pages
        if gpu:
            for_passes = runner.profile()
            count = _pool(device.room(share) - for_passes, size, context, options)
            log.debug("Passes take %d bytes, and the cache has %d pages.", for_passes, count)
        runner.allocate(count)
        return runner

    return Deployment(
        runner="torch",
        backend=device.name if gpu else "torch on cpu",
        precision=precision,
        threads=model.threads,
        context=context,
        page_count=pages,
        size=size,
        graph=graph,
        start=start,
        gpu_bandwidth=device.bandwidth if gpu else None,
    )


def _footprint(graph: Graph, options: LoadOptions) -> Footprint:
    """The embedding is in memory too. What passes need is a guess, until one is profiled."""
    matrices = {node.weight for node in graph.of_kind(Linear)}
    tables = {node.table for node in graph.of_kind(Embed)} - matrices
    rows, logits = options.max_num_batched_tokens, graph.outputs["logits"]
    widest = max(node.out.width for node in graph.nodes if node.out != logits)
    passes = rows * (4 * logits.width + 12 * widest) + min(rows, 128) * 24 * logits.width
    size = footprint(graph)
    held = sum(table.encoding.size(table.shape) for table in tables)
    return replace(size, beside=size.beside + held + passes)


def _pool(memory: int, size: Footprint, context: int, options: LoadOptions) -> int:
    """The pages in that much of a GPU's memory, and never too few for the promised context."""
    page, one_sequence = _PAGE * size.kv_per_token, -(-context // _PAGE)
    if options.kv_cache_memory:
        return options.kv_cache_memory // page
    pages = max(memory // page, one_sequence)
    return (
        pages if options.gpu_memory_utilization else min(pages, options.max_num_seqs * one_sequence)
    )
