"""The pages of keys and values, or of latents."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from finback.runners.memory import reserve

_Kind: TypeAlias = tuple[torch.dtype, tuple[int, ...], bool]  # type, shape, and whether it slides


class Cache:
    """The pages of all layers. Those of one kind share a tensor, so a page is copied at once.

    Pages of bytes hold e4m3fn codes on every device, and never that of -0. Their type only says
    how the kernels are to widen them.
    """

    def __init__(self, place: torch.device) -> None:
        self._place, self._page_count = place, 0
        self._layers: Counter[_Kind] = Counter()
        self.pools: dict[_Kind, Tensor] = {}  # [layer, page, ...]

    def add_layer(self, dtype: torch.dtype, *page: int, slides: bool) -> Callable[[], Tensor]:
        """One that `slides` has the window pages, which are numbered after the others."""
        index = self._layers[kind := (dtype, page, slides)]
        self._layers[kind] += 1
        return lambda: self.pools[kind][index]

    def allocate(self, pages: int, window_pages: int) -> None:
        """Not zeroed: nothing reads a position before it is written."""
        self.pools.clear()
        self._page_count = pages
        for kind, layers in self._layers.items():
            dtype, page, slides = kind
            self.pools[kind] = self._empty(
                (layers, window_pages if slides else pages, *page), dtype
            )

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            first = self._page_count * (is_window := source >= self._page_count)
            for (_, _, slides), pool in self.pools.items():
                if slides == is_window:
                    pool[:, target - first] = pool[:, source - first]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size and self._place.type == "cpu":
            return torch.from_numpy(reserve((size,), "uint8")).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._place)
