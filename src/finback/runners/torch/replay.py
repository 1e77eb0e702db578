"""Decoding and checking drafts by CUDA graphs: one launch for a pass, at a few padded sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finback.runners.base import NO_INTS, Batch
from finback.runners.torch.device import Device
from finback.runners.torch.inputs import Inputs, Staging
from finback.runners.torch.lowering import Program

_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_START = np.zeros(1, np.int32)
_NOTHING = Batch(NO_INTS, NO_INTS, _START, NO_INTS, _START, (), ())


def padded_sizes(max_rows: int) -> list[int]:
    return sorted({min(size, max_rows) for size in _SIZES})


class Replays:
    """Where nothing can be captured, a replay is the same call on the same buffers."""

    def __init__(
        self, program: Program, staging: Staging, device: Device, sizes: list[int], rows_each: int
    ) -> None:
        self._program, self._staging, self._device = program, staging, device
        self.sizes, self._rows_each = sizes, rows_each
        self._logits = torch.empty(
            (self.sizes[-1], program.logits.width), dtype=torch.float32, device=device.place
        )
        capture = _Capture() if device.is_gpu and device.kernels else lambda work: work
        # Largest first, so that the others fit in the memory that it took. All rows are padding,
        # so the cache is not touched.
        self._replays = {
            size: capture(partial(self._pass, staging.put(_NOTHING, size)))
            for size in reversed(self.sizes)
        }

    def takes(self, batch: Batch) -> bool:
        """Whether no sequence has more rows than a token and its drafts."""
        few = int(np.diff(batch.row_starts).max()) <= self._rows_each
        return few and len(batch.tokens) <= self.sizes[-1]

    def run(self, batch: Batch) -> Tensor:
        """The logits of the wanted rows, which the next replay overwrites."""
        size = self.sizes[bisect_left(self.sizes, len(batch.tokens))]
        self._staging.put(batch, size)
        self._replays[size]()
        wanted = [each.row for each in batch.to_sample]
        if wanted == list(range(len(wanted))):
            return self._logits[: len(wanted)]
        return self._logits.index_select(0, self._device.send(np.array(wanted)))

    def close(self) -> None:
        self._replays.clear()

    def _pass(self, inputs: Inputs) -> None:
        self._logits[: len(inputs.tokens)] = self._program.run(inputs)


class _Capture:
    """The graphs share their memory, as no two run at once and none leaves a result there."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        # Triton compiles and the BLAS takes its stream's workspace now: neither may in a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Another model's thread may be using the GPU meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return lambda: graph.replay()
