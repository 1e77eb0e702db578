"""What the kernels' launches have in common."""

import os

import torch

# Fused multiply-adds are Triton's default up to 3.9, which warns that they will not stay so.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# Two for each of an H100's 132 multiprocessors. It is the same on every card, as sums are then.
ENOUGH_PROGRAMS = 264


def stages() -> int:
    """How many tiles a loop has in flight. AMD's 64 kB of shared memory hold fewer."""
    return 2 if torch.version.hip else 3


def warps(threads: int) -> int:
    """For a kernel that needs all the registers it can get. An AMD warp has 64 threads, and past
    four warps each gets half the registers."""
    return 4 if torch.version.hip else threads // 32


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int, floor: int = 1, ceiling: int = 1 << 20) -> int:
    return max(floor, min(1 << (least - 1).bit_length(), ceiling))
