"""How a checkpoint will run on this machine. All is decided, or refused, before any long work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError, InputError
from finback.llm.model import Model
from finback.models.footprint import Footprint
from finback.models.graph import Graph
from finback.params import LoadOptions
from finback.runners.base import Runner

log = logging.getLogger(__name__)

UTILIZATION = 0.9  # of a GPU's memory, unless gpu_memory_utilization is given
_KEPT_PREFIXES = 1 << 30  # bytes of finished requests' cache, unless kv_cache_memory is given


class Started(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    mtp: Runner | None = None  # the layer that drafts, if it was asked for


@dataclass(frozen=True, kw_only=True)
class Deployment:
    runner: str
    backend: str  # the instruction set, the GPU or the execution provider
    precision: str  # with the quantiser and its options, unless they are the usual ones
    threads: int
    context: int
    page_size: int
    page_count: int  # on a GPU an estimate, which the runner's own replaces
    size: Footprint
    graph: Graph | None  # None for a graph that runs in ONNX Runtime as it is
    start: Callable[[Started | None], Started]  # beside a model whose threads it may share
    gpu_bandwidth: Callable[[], float] | None = None  # measures it, if Finback drives a GPU itself

    @property
    def held_memory(self) -> int:
        """With its cache full."""
        cache = self.page_count * self.page_size * self.size.kv_per_token
        return self.size.weights + self.size.beside + cache


def pages_and_context(
    model: Model, options: LoadOptions, size: Footprint, memory: int, page_size: int
) -> tuple[int, int]:
    pages = cache_capacity(options.kv_cache_memory, size, memory, page_size) // page_size
    context = fitting_context(model.context, options.max_model_len, pages * page_size)
    if not options.kv_cache_memory:
        pages = min(pages, options.max_num_seqs * -(-context // page_size))
    return pages, context


def kept_pages(options: LoadOptions, size: Footprint, page_size: int) -> int:
    """How many pages finished requests may keep, where a page takes memory only once used."""
    return (options.kv_cache_memory or _KEPT_PREFIXES) // (page_size * size.kv_per_token)


def cache_capacity(asked: int | None, size: Footprint, memory: int, least_tokens: int) -> int:
    """In tokens."""
    if asked is None:
        return size.tokens_within(memory)
    least, most = least_tokens * size.kv_per_token, memory - size.resident
    if not least <= asked <= most:
        raise InputError(
            f"kv_cache_memory must be from {least} (one page) to {most} (all the memory beside "
            f"the weights), not {asked}."
        )
    return asked // size.kv_per_token


def fitting_context(longest: int, asked: int | None, capacity: int) -> int:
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
