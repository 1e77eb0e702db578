"""Short runs of the real kernels over uncached memory, for tuning.py to time."""

import itertools
import time
from typing import NamedTuple

import numpy as np

from finback import _core, machine
from finback._core import PANEL
from finback.graph.ops import Param
from finback.quant.encoding import Bytes
from finback.quant.stepped import STEPPED
from finback.runners.activations import Buffer, Form
from finback.runners.memory import reserve
from finback.runners.native.packing import Packed

_TRIAL_BYTES = 1 << 22  # for each thread: about its share of a layer's matmul
_MIN_BYTES, _MAX_BYTES = 1 << 28, 1 << 30  # bytes that all the trials read in turn
_MIN_SLICES = 4
_WIDTH, _MANY_ROWS = 2048, 8
_HEADS, _KV_HEADS, _HEAD_SIZE = 16, 4, 128


class AccessPattern(NamedTuple):
    """How a thread reads memory. native/access_pattern.h explains both fields."""

    streams: int
    prefetch_distance: int

    def __str__(self) -> str:
        plural = "s" * (self.streams > 1)
        return f"{self.streams} stream{plural}, {self.prefetch_distance // 1024} KB ahead"


class Trials:
    """Microbenchmarks of the CPU kernels.

    Each public method runs one kernel on the next slice of a large buffer, and returns the seconds
    that it took.
    """

    def __init__(self, pool: _core.Pool, threads: int) -> None:
        size = min(max(_MIN_BYTES, 16 * threads * _TRIAL_BYTES), _MAX_BYTES)
        size = max(min(size, machine.available_memory() // 4), _MIN_SLICES * _TRIAL_BYTES)
        slice_bytes = min(threads * _TRIAL_BYTES, size // _MIN_SLICES)
        memory = reserve((size // slice_bytes, slice_bytes), np.uint8, huge_pages=True)
        memory[:, ::4096] = 0  # reading a page that was never written touches no memory
        self._pool, self._borrowed = pool, list[object]([memory])
        self._turns = itertools.cycle([(self._matmul(x), *self._attention(x)) for x in memory])

    def few_rows(self, pattern: AccessPattern) -> float:
        return _timed(next(self._turns)[0], pattern, rows=1, pages=1)

    def many_rows(self, pattern: AccessPattern) -> float:
        return _timed(next(self._turns)[0], pattern, rows=_MANY_ROWS, pages=1)

    def kv_cache(self, pattern: AccessPattern) -> float:
        _, plan, pages = next(self._turns)
        return _timed(plan, pattern, rows=1, pages=pages)

    def _matmul(self, memory: Bytes) -> _core.Plan:
        packed = Packed(Param("trial", (PANEL, _WIDTH), STEPPED), "matrix")
        tiles = _rows_of(memory, *packed.shape[1:])
        plan = _core.Plan(self._pool, machine.instruction_set(), _MANY_ROWS)
        x, out = self._buffer(_WIDTH, blocks=True), self._buffer(len(tiles) * PANEL)
        plan.matmul(x, None, [_core.Projection(packed.matrix(tiles), None, None, out, None)], None)
        return plan

    def _attention(self, memory: Bytes) -> tuple[_core.Plan, int]:
        dtype = _core.CacheType.int16
        pages = _rows_of(memory, _core.page_bytes(dtype, _KV_HEADS, _HEAD_SIZE))
        plan = _core.Plan(self._pool, machine.instruction_set(), 1)
        x, out = self._buffer(_HEADS * _HEAD_SIZE), self._buffer(_HEADS * _HEAD_SIZE)
        plan.attention(pages, dtype, _HEADS, _KV_HEADS, _HEAD_SIZE, x, x, x, x, 1, out, _HEAD_SIZE)
        return plan, len(pages)

    def _buffer(self, width: int, *, blocks: bool = False) -> _core.Activation:
        self._borrowed.append(buffer := Buffer(Form(width, not blocks, blocks), _MANY_ROWS))
        return buffer.activation


def _rows_of(memory: Bytes, *shape: int) -> Bytes:
    size = int(np.prod(shape))
    return memory[: len(memory) // size * size].reshape(-1, *shape)


def _timed(plan: _core.Plan, pattern: AccessPattern, rows: int, pages: int) -> float:
    """Returns the seconds of one pass over the last rows of a sequence that fills its pages."""
    positions = np.arange(pages * PANEL - rows, pages * PANEL, dtype=np.int32)
    row_starts, page_starts = np.array([0, rows], np.int32), np.array([0, pages], np.int32)
    table, wanted = np.arange(pages, dtype=np.int32), np.empty(0, np.int32)
    plan.set_access_patterns(pattern, pattern, pattern)
    began = time.perf_counter()
    plan.run(positions, positions, row_starts, [table], page_starts, wanted)
    return time.perf_counter() - began
