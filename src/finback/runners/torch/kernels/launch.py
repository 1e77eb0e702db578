"""What the kernels' launches have in common."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl

# Fused multiply-adds are Triton's default up to 3.9, which warns that they will not stay so.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# Two for each of an H100's 132 multiprocessors. It is the same on every card, as sums are then.
ENOUGH_PROGRAMS = 264


class Kernel:
    """From Hopper on, one starts while the one before it still runs, so it must call `follow`."""

    def __init__(self, function: Callable[..., None], unspecialized: tuple[str, ...]) -> None:
        self._jit = triton.jit(function, do_not_specialize=unspecialized)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self._jit[grid], launch_pdl=True) if starts_early() else self._jit[grid]


def kernel(*unspecialized: str) -> Callable[[Callable[..., None]], Kernel]:
    """The integers that it names may change without a new compilation."""
    return partial(Kernel, unspecialized=unspecialized)


@triton.jit
def follow():
    """Waits for the kernel before. Until then, only read, and only weights and the batch."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()  # first, so a matmul can fetch across a short kernel
        tl.extra.cuda.gdc_wait()


@cache
def architecture() -> int | str | None:
    """NVIDIA's compute capability as in sm_90, or AMD's name. The interpreter has none."""
    found: int | str | None = getattr(tl.target_info.current_target(), "arch", None)
    return found


def is_amd() -> bool:
    return isinstance(architecture(), str)


def starts_early() -> bool:
    return isinstance(found := architecture(), int) and found >= 90


def is_roomy() -> bool:
    """Whether a program may have over 200 kB of shared memory, and not 64 or 99."""
    return architecture() in (90, 100, 103)


def stages() -> int:
    """How many tiles a loop has in flight."""
    return 2 if is_amd() else 3


def warps(threads: int) -> int:
    """For a kernel that needs all the registers it can get. An AMD warp has 64 threads, and past
    four warps each gets half the registers."""
    return 4 if is_amd() else max(4, threads // 32)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int, floor: int = 1, ceiling: int = 1 << 20) -> int:
    return max(floor, min(1 << (least - 1).bit_length(), ceiling))
