"""How a checkpoint will run on this machine. All is decided, or refused, before any long work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from finback.checkpoint.base import Weights
from finback.engine.engine import Engine
from finback.errors import FinbackError, InputError
from finback.models.footprint import Footprint
from finback.models.graph import Graph

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    runner: str
    backend: str  # the instruction set, or the execution provider
    precision: str  # with the quantiser and its options, unless they are the usual ones
    threads: int
    context: int
    page_count: int
    size: Footprint
    graph: Graph | None  # None for a graph that runs in ONNX Runtime as it is
    start: Callable[[Callable[[Graph], Weights]], Engine]  # given how to get a graph's weights


def cache_capacity(asked: int | None, size: Footprint, memory: int, least_tokens: int) -> int:
    """In tokens."""
    if asked is None:
        return size.tokens_within(memory)
    least, most = least_tokens * size.kv_per_token, memory - size.weights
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
