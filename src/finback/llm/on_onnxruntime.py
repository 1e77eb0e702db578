"""Deploying on the onnxruntime runner."""

import logging
from typing import Any

from finback import machine
from finback.checkpoint.onnx.folder import OnnxModel
from finback.checkpoint.onnx.settings import Stage
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.errors import InputError
from finback.llm.deployment import Deployment, Started, cache_capacity, fitting_context
from finback.llm.model import Model
from finback.llm.sizing import too_large
from finback.models.footprint import Footprint
from finback.params import LoadOptions
from finback.runners.onnxruntime.providers import is_installed, open_session, providers_for

log = logging.getLogger(__name__)

_SEQUENCES = 8  # they take turns, so more at once would only cost memory
_PAGES = 64 + _SEQUENCES  # only beams ever touch more than one for each sequence
_ON_DEVICE = ("cuda", "dml")  # providers whose memory the cache can stay in


def has_its_device(onnx: OnnxModel, options: LoadOptions) -> bool:
    """Whether -e auto finds the provider that the folder was built for."""
    wanted = list(onnx.settings.stages[0].session.providers)
    if not wanted or options.device != "auto" or options.runner == "native":
        return False
    if not (found := is_installed(wanted[0])):
        log.info(
            "The folder is for %s, whose provider is not installed: it runs on the CPU.", wanted[0]
        )
    return found


def deploy(model: Model, onnx: OnnxModel, options: LoadOptions) -> Deployment:
    settings, config, name = onnx.settings, model.config, model.checkpoint.name
    if model.recipe is not None:
        raise InputError(
            f"{name} runs in ONNX Runtime as it is, in {onnx.precision}. "
            "Drop -p and the quantiser's options, or build another folder."
        )
    if options.fp8_cache:
        raise InputError(
            f"{name} runs in ONNX Runtime, with its graph's cache. Drop --kv-cache-dtype."
        )
    is_pipeline = len(settings.stages) > 1
    providers = {
        stage.name: providers_for(stage, onnx.graphs[stage.filename], options.device, is_pipeline)
        for stage in settings.stages
    }
    backend = next((provider for each in providers.values() for provider in each), "cpu")
    cached = 2 * config.layers * config.kv_heads * config.head_size
    size = Footprint(onnx.size, cached * onnx.cache_type.itemsize)
    memory, context = machine.available_memory(), model.context
    if backend == "cpu":
        if not size.fits(memory):
            advice = "Free some, or pick a smaller variant."
            raise too_large(model.checkpoint, onnx.precision, size, memory, advice)
        capacity = cache_capacity(options.kv_cache_memory, size, memory, 2)
        context = fitting_context(context, options.max_model_len, capacity)

    def session(stage: Stage) -> Any:
        graph = onnx.graphs[stage.filename]
        return open_session(stage, graph, providers[stage.name], options.threads, model.threads)

    def start(_: Started | None) -> Started:
        from finback.runners.onnxruntime.pipeline import Pipeline
        from finback.runners.onnxruntime.runner import OnnxRuntimeRunner

        runner = OnnxRuntimeRunner(
            Pipeline(onnx, config, backend if backend in _ON_DEVICE else "cpu", session),
            settings,
            config,
            vocabulary=model.vocabulary,
            max_rows=settings.search.get("chunk_size") or options.max_num_batched_tokens,
            page_count=_PAGES,
        )
        pool = PagePool(_PAGES, runner.page_size, 1, reuse=options.enable_prefix_caching)
        return Started(
            runner, Scheduler(pool, runner.max_rows, min(options.max_num_seqs, _SEQUENCES))
        )

    threads = options.threads or settings.stages[0].session.options.get("intra_op_num_threads")
    return Deployment(
        runner="onnxruntime",
        backend=f"onnxruntime on {backend}",
        precision=onnx.precision,
        threads=threads or model.threads,
        context=context,
        page_size=config.context,
        page_count=_PAGES,
        size=size,
        graph=None,
        start=start,
    )
