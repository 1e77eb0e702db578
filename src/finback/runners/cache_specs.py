"""How much memory each cache group needs, and which layers belong to it.

A cache group is a set of layers that keep the same kind of per-sequence state, and so share a page
table. Group 0 is full attention, which has a page for every position and takes the memory that the
others leave. Each further group is bounded: a sequence needs the same number of its pages however
long it grows. engine/cache_groups.py hands out the pages.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from finback.graph.footprint import Footprint
from finback.graph.ops import Attention, Node


@dataclass(frozen=True, kw_only=True)
class BoundedSpec(ABC):
    """The size of a cache group whose state does not grow with the context."""

    page_bytes: int  # in all of the group's layers together
    sequence_pages: int  # that each running sequence may hold
    step_pages: int  # that one batch may need on top of those
    page_count: int = 0  # the memory plan sets it

    @abstractmethod
    def holds(self, layer: Node) -> bool:
        """Returns whether the layer keeps its state in this group."""


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSpec(BoundedSpec):
    """The KV cache of the layers with sliding-window attention."""

    window: int  # in positions; the widest, if the layers differ

    def holds(self, layer: Node) -> bool:
        return isinstance(layer, Attention) and bool(layer.window)


def bounded_specs(size: Footprint, page_size: int, max_rows: int) -> list[BoundedSpec]:
    """Returns the bounded groups that a model can have, with no pages yet."""
    if not size.window:
        return []
    sliding = SlidingWindowSpec(
        window=size.window,
        page_bytes=size.sliding_per_token * page_size,
        # The window may begin inside one page, and a step's rows may end inside another.
        sequence_pages=-(-size.window // page_size) + 2,
        step_pages=max_rows // page_size,
    )
    return [sliding]


def group_of(layer: Node, specs: Sequence[BoundedSpec]) -> int:
    """Returns the number of the cache group that holds a layer's state."""
    return next((group for group, spec in enumerate(specs, 1) if spec.holds(layer)), 0)
