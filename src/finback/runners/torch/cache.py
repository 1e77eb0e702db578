"""The pages of keys and values, or of latents."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from finback.runners.memory import reserve

_Kind: TypeAlias = tuple[torch.dtype, tuple[int, ...]]  # a page's type and shape


class Cache:
    """The pages of all layers. Those of one kind share a tensor, so a page is copied at once.

    Pages of bytes hold e4m3fn codes on every device, and never that of -0. Their type only says
    how the kernels are to widen them.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._layers: Counter[_Kind] = Counter()
        self.pools: dict[_Kind, Tensor] = {}  # [layer, page, ...]

    def add_layer(self, dtype: torch.dtype, *page: int) -> Callable[[], Tensor]:
        index = self._layers[dtype, page]
        self._layers[dtype, page] += 1
        return lambda: self.pools[dtype, page][index]

    def allocate(self, pages: int) -> None:
        """Not zeroed: nothing reads a position before it is written."""
        self.pools.clear()
        for (dtype, page), layers in self._layers.items():
            self.pools[dtype, page] = self._empty((layers, pages, *page), dtype)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            for pool in self.pools.values():
                pool[:, target] = pool[:, source]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size and self._place.type == "cpu":
            return torch.from_numpy(reserve((size,), "uint8")).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._place)
