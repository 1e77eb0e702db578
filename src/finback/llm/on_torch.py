"""Deploying on the torch runner."""

import logging
from functools import partial

import torch

from finback import machine
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.checkpoint.codes import quantized_once
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError
from finback.llm import deployment
from finback.llm.deployment import Deployment, Started
from finback.llm.model import Model
from finback.llm.quantizing import prepared_weights
from finback.llm.sizing import Sizer
from finback.models.footprint import Footprint
from finback.models.graph import Graph
from finback.models.sharding import Layout, shard
from finback.models.slices import sliced
from finback.params import LoadOptions
from finback.runners.torch import collectives
from finback.runners.torch.device import open_device
from finback.runners.torch.loader import Loader
from finback.runners.torch.runner import TorchRunner

log = logging.getLogger(__name__)

_PAGE = TorchRunner.page_size


def deploy(model: Model, options: LoadOptions, reserved: int = 0, *, gpu: bool) -> Deployment:
    device, checkpoint = open_device(gpu=gpu), model.checkpoint
    sizer = Sizer(checkpoint, options, torch=True, gpu=gpu)
    recipe = model.recipe and sizer.recipe
    if gpu and not device.kernels:
        log.warning("Triton is missing or has no support for %s, so it runs slowly.", device.name)

    def elsewhere(size: Footprint) -> str:
        if gpu and size.fits(device.room(1)):
            return " A higher --gpu-memory-utilization would hold it as it is."
        return " -e cpu runs it on the CPU." * gpu

    share = options.gpu_memory_utilization or deployment.UTILIZATION
    memory = (device.room(share) if gpu else machine.available_memory()) - reserved
    sized = sizer.fitting(recipe, memory, elsewhere)
    graph, precision, size = sized.graph, sized.precision, sized.size
    pages, context = deployment.pages_and_context(model, options, size, memory, _PAGE)

    def start(_: Started | None) -> Started:
        layout = Layout.of(options)
        graphs = [shard(each, model.rank, layout) for each in (graph, sized.mtp) if each]
        joined = graphs[0].joined(graphs[-1])
        # Checked and calibrated as a whole model, and only then cut.
        weights = sliced(prepared_weights(model, sized.joined, sized.weights), joined)
        if recipe and recipe.quantizer == "search" and options.load_format != "dummy":
            params = [param for node in joined.nodes for param in node.params]
            wanted = {(param.name, param.encoding) for param in params}
            variant = f"{precision}-torch{'-mtp' * bool(sized.mtp)}{layout.name(model.rank)}"
            file = CacheFile(checkpoint.name, variant)
            weights = quantized_once(file, weights, wanted, model.threads)
        try:
            runner, *mtp = load(weights, graphs)
        except torch.OutOfMemoryError:
            raise FinbackError(
                f"{device.name} ran out of memory while {checkpoint.name} was loading. Free some, "
                "or lower --gpu-memory-utilization or --max-num-batched-tokens."
            ) from None
        machine.release_free_memory()
        keep = runner.page_count if gpu else deployment.kept_pages(options, size, _PAGE)
        pool = PagePool(runner.page_count, _PAGE, keep, reuse=options.enable_prefix_caching)
        return Started(runner, Scheduler(pool, runner.max_rows, options.max_num_seqs), *mtp)

    def load(weights: Weights, graphs: list[Graph]) -> list[TorchRunner]:
        """The model's runner, and that of its MTP layer, which has as many pages."""
        if not gpu:
            torch.set_num_threads(model.threads)
        loader = Loader(weights, device)
        new_runner = partial(
            TorchRunner,
            vocabulary=model.vocabulary,
            context=context,
            max_rows=options.max_num_batched_tokens,
            max_sequences=options.max_num_seqs,
            eager=options.enforce_eager or options.exchanges,
            drafts=options.most_drafts,
        )
        runners = [new_runner(graphs[0], loader, device)]
        runners += [new_runner(mtp, loader, device, drafts_for=runners[0]) for mtp in graphs[1:]]
        loader.fill(model.threads)
        count = pages
        if gpu:
            for_passes = sum(runner.profile() for runner in runners)
            count = _pool(device.room(share) - for_passes, size, context, options)
            log.debug("Passes take %d bytes, and the cache has %d pages.", for_passes, count)
        if options.tensor_parallel_size > 1:  # one page table serves them all
            count = collectives.least(count, device.place)
        for runner in runners:
            runner.allocate(count)
        return runners

    return Deployment(
        runner="torch",
        backend=device.name if gpu else "torch on cpu",
        precision=precision,
        threads=model.threads,
        context=context,
        page_size=_PAGE,
        page_count=pages,
        size=size,
        graph=graph,
        start=start,
        gpu_bandwidth=device.bandwidth if gpu else None,
    )


def _pool(memory: int, size: Footprint, context: int, options: LoadOptions) -> int:
    """The pages in that much of a GPU's memory, and never too few for the promised context."""
    page, one_sequence = _PAGE * size.kv_per_token, -(-context // _PAGE)
    if options.kv_cache_memory:
        return options.kv_cache_memory // page
    pages = max(memory // page, one_sequence)
    return (
        pages if options.gpu_memory_utilization else min(pages, options.max_num_seqs * one_sequence)
    )
