"""Deploying on the native runner."""

from collections.abc import Callable
from typing import get_args

from finback import machine
from finback.checkpoint.base import Checkpoint, Weights
from finback.checkpoint.cache import CacheFile
from finback.engine.engine import Engine
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError
from finback.llm.deployment import Deployment, cache_capacity, fitting_context
from finback.llm.model import Model
from finback.models import dense
from finback.models.footprint import Footprint, footprint
from finback.models.graph import Graph
from finback.models.precision import Recipe, as_stored, main_encoding, with_precision
from finback.params import LoadOptions, Precision
from finback.quant.encoding import Encoding
from finback.runners.native.packed import open_packed
from finback.runners.native.runner import NativeRunner
from finback.storage import format_size

_PAGE = NativeRunner.page_size
_KEPT_PREFIXES = 1 << 30  # bytes of finished requests' cache, unless kv_cache_memory is given


def deploy(model: Model, recipe: Recipe | None, options: LoadOptions) -> Deployment:
    """With no recipe, the weights keep the encodings that they are stored in."""
    checkpoint, graph = model.checkpoint, dense.build(model.config)
    graph = (
        with_precision(graph, recipe)
        if recipe
        else as_stored(graph, checkpoint.weights(graph.shapes))
    )
    precision = str(recipe or main_encoding(graph))
    size, memory = footprint(graph), machine.available_memory()
    if not size.fits(memory):
        raise _too_large(checkpoint, precision, size, memory)
    pages = cache_capacity(options.kv_cache_memory, size, memory, _PAGE) // _PAGE
    context = fitting_context(model.context, options.max_model_len, pages * _PAGE)
    if not options.kv_cache_memory:
        pages = min(pages, options.max_num_seqs * -(-context // _PAGE))

    def start(weights_for: Callable[[Graph], Weights]) -> Engine:
        file = CacheFile(checkpoint.name, precision if recipe else f"{precision}-stored")
        runner = NativeRunner(
            graph,
            open_packed(file, graph, weights_for(graph), model.threads),
            vocabulary=model.vocabulary,
            threads=model.threads,
            max_rows=options.max_num_batched_tokens,
            page_count=pages,
        )
        machine.release_free_memory()
        keep = (options.kv_cache_memory or _KEPT_PREFIXES) // (_PAGE * size.kv_per_token)
        pool = PagePool(pages, _PAGE, keep, reuse=options.enable_prefix_caching)
        return Engine(runner, Scheduler(pool, runner.max_rows, options.max_num_seqs))

    isa = machine.instruction_set()
    return Deployment("native", isa, precision, model.threads, context, pages, size, graph, start)


def _too_large(checkpoint: Checkpoint, asked: str, size: Footprint, memory: int) -> FinbackError:
    graph = dense.build(checkpoint.config)
    sizes = {p: footprint(with_precision(graph, Recipe(Encoding(p)))) for p in get_args(Precision)}
    fitting = [precision for precision, other in sizes.items() if other.fits(memory)]
    advice = (
        f"It would fit with -p {' or -p '.join(fitting)}."
        if fitting
        else "Free some memory, or pick a smaller model from `finback models list`."
    )
    return FinbackError(
        f"{checkpoint.name} needs {format_size(size.least_memory)} of memory in {asked}, but only "
        f"{format_size(memory)} is available. {advice}"
    )
