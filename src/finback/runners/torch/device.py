"""Where the torch runner computes, and how data gets there and back without waiting."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module, util
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PROBE_BYTES = 1 << 30  # well past any GPU's caches


@dataclass(frozen=True)
class Device:
    place: torch.device
    kernels: bool  # whether operations run as Triton kernels, or in their plain forms
    fp8: torch.dtype = torch.float8_e4m3fn  # the e4m3 that it can widen itself, or else bytes
    units: frozenset[str] = frozenset()  # the small floats that its matrix units are to multiply

    @property
    def is_gpu(self) -> bool:
        return bool(self.place.type == "cuda")

    @property
    def name(self) -> str:
        return str(torch.cuda.get_device_name(self.place)) if self.is_gpu else "cpu"

    @property
    def ops(self) -> ModuleType:
        """The two modules have the same functions."""
        return import_module(f"{__package__}.{'kernels' if self.kernels else 'plain'}")

    def current(self) -> AbstractContextManager[Any]:
        """Triton and CUDA graphs use the thread's current GPU, wherever their tensors are."""
        return torch.cuda.device(self.place) if self.is_gpu else nullcontext()

    def send(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Queues a copy. Torch lends no pinned block again until the copy from it is done."""
        staged = torch.from_numpy(np.ascontiguousarray(array))
        if self.is_gpu:
            staged = staged.pin_memory()
        if into is None:
            return staged.to(self.place, non_blocking=True)
        return into.copy_(staged, non_blocking=True)

    def fetch(self, tensor: Tensor) -> Tensor:
        """Queues a copy to the host, which must not be read before a later `mark` is reached."""
        return tensor.to("cpu", non_blocking=True, copy=True)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far, and for no later work."""
        if not self.is_gpu:
            return lambda: None
        event = torch.cuda.Event()
        event.record()
        return lambda: event.synchronize()

    def room(self, share: float) -> int:
        """Bytes that can be taken before this share of the GPU's memory is full."""
        self.release()
        free, total = torch.cuda.mem_get_info(self.place)
        return max(0, int(free - (1 - share) * total))

    def total(self) -> int:
        """Bytes of the GPU's memory. Unlike `room`, this opens no context on it."""
        return int(torch.cuda.get_device_properties(self.place).total_memory)

    def peak_of(self, work: Callable[[], object]) -> int:
        """The most bytes of the GPU's memory that some work takes while it runs."""
        self.release()
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_reserved(self.place)
        work()
        return int(torch.cuda.max_memory_reserved(self.place) - before)

    def release(self) -> None:
        """Gives the driver the memory that torch keeps for later."""
        if self.is_gpu:
            torch.cuda.empty_cache()

    def bandwidth(self) -> float:
        """Bytes per second that a large copy reads and writes, at best."""
        size = min(_PROBE_BYTES, self.room(1) // 4) if self.is_gpu else _PROBE_BYTES // 16
        with self.current():
            source = torch.randint(256, (size,), dtype=torch.uint8, device=self.place)
            target, best = torch.empty_like(source), 0.0
            for _ in range(5):
                self.mark()()
                start = time.perf_counter()
                for _ in range(10):
                    target.copy_(source)
                self.mark()()
                best = max(best, 20 * size / (time.perf_counter() - start))
        return best


def open_device(*, gpu: bool) -> Device:
    if not gpu:
        return Device(torch.device("cpu"), kernels=False)
    place = torch.device("cuda", torch.cuda.current_device())
    # Triton supports NVIDIA's cards from Ampere on, and does not come with torch on Windows.
    recent = bool(torch.version.hip) or torch.cuda.get_device_capability(place) >= (8, 0)
    card = torch.cuda.get_device_properties(place)
    kind = small_floats(card.gcnArchName if torch.version.hip else 10 * card.major + card.minor)
    return Device(place, recent and util.find_spec("triton") is not None, *kind)


def small_floats(architecture: str | int) -> tuple[torch.dtype, frozenset[str]]:
    """A card's `fp8` and `units`, by AMD's name for it, or by NVIDIA's capability as in sm_90."""
    match architecture.partition(":")[0] if isinstance(architecture, str) else architecture >= 89:
        case "gfx950":
            return torch.float8_e4m3fn, frozenset({"fp8", "mxfp4"})
        case "gfx942":
            return torch.float8_e4m3fnuz, frozenset({"fp8"})
        case True:
            return torch.float8_e4m3fn, frozenset({"fp8"})
    return torch.uint8, frozenset()
