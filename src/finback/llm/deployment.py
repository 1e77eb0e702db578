"""How a checkpoint will run on this machine. All is decided, or refused, before any long work."""

import logging
from dataclasses import dataclass
from typing import get_args

from finback import machine
from finback.checkpoint.base import Checkpoint, Weights
from finback.checkpoint.cache import CacheFile
from finback.engine.engine import Engine
from finback.engine.pages import PagePool
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError, InputError
from finback.llm.model import Model
from finback.models import dense
from finback.models.footprint import Footprint, footprint
from finback.models.graph import Graph
from finback.models.precision import Recipe, with_precision
from finback.params import LoadOptions, Precision
from finback.quant.encoding import Encoding
from finback.runners.native.packed import open_packed
from finback.runners.native.runner import NativeRunner
from finback.storage import format_size

log = logging.getLogger(__name__)

_PAGE = NativeRunner.page_size
_KEPT_PREFIXES = 1 << 30  # bytes of finished requests' cache, unless kv_cache_memory is given


@dataclass(frozen=True)
class Deployment:
    model: Model
    options: LoadOptions
    graph: Graph
    precision: str  # with the quantiser and its options, unless they are the usual ones
    instruction_set: str
    context: int
    page_count: int

    @property
    def threads(self) -> int:
        return self.model.threads

    def start(self, weights: Weights) -> Engine:
        """Packs the weights if need be."""
        options, file = self.options, CacheFile(self.model.checkpoint.name, self.precision)
        runner = NativeRunner(
            self.graph,
            open_packed(file, self.graph, weights, self.threads),
            vocabulary=self.model.vocabulary,
            threads=self.threads,
            max_rows=options.max_num_batched_tokens,
            page_count=self.page_count,
        )
        machine.release_free_memory()
        page_bytes = _PAGE * footprint(self.graph).kv_per_token
        keep = (options.kv_cache_memory or _KEPT_PREFIXES) // page_bytes
        pages = PagePool(self.page_count, _PAGE, keep if options.enable_prefix_caching else 0)
        return Engine(runner, Scheduler(pages, runner.max_rows, options.max_num_seqs))


def check_device(options: LoadOptions) -> None:
    if options.device not in ("auto", "cpu"):
        raise InputError(f"This version cannot run on {options.device}. Use -e cpu.")
    if options.runner not in (None, "native"):
        raise InputError(f"This version has no {options.runner} runner. Use --runner native.")


def deploy(model: Model, recipe: Recipe, options: LoadOptions) -> Deployment:
    checkpoint, precision = model.checkpoint, str(recipe)
    graph = with_precision(dense.build(checkpoint.config), recipe)
    size, memory = footprint(graph), machine.available_memory()
    if not size.fits(memory):
        raise _too_large(checkpoint, precision, size, memory)

    capacity = size.tokens_within(memory)
    if options.kv_cache_memory:
        capacity = _asked_capacity(options.kv_cache_memory, size, memory)
    pages = capacity // _PAGE
    context = _context(checkpoint.config.context, options.max_model_len, pages * _PAGE)
    if not options.kv_cache_memory:
        pages = min(pages, options.max_num_seqs * -(-context // _PAGE))
    isa = machine.instruction_set()
    return Deployment(model, options, graph, precision, isa, context, pages)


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


def _asked_capacity(asked: int, size: Footprint, memory: int) -> int:
    least, most = _PAGE * size.kv_per_token, memory - size.weights
    if not least <= asked <= most:
        raise InputError(
            f"kv_cache_memory must be from {least} (one page) to {most} (all the memory beside "
            f"the weights), not {asked}."
        )
    return asked // size.kv_per_token


def _context(longest: int, asked: int | None, capacity: int) -> int:
    if asked is None:
        if capacity < longest:
            log.info("Memory holds a context of %d of the model's %d tokens.", capacity, longest)
        return min(longest, capacity)
    if asked > capacity:
        raise FinbackError(
            f"A context of {asked} tokens does not fit in the memory for the cache, which holds "
            f"{capacity}. Lower --max-model-len."
        )
    return asked
