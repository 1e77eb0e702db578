"""Collectives between ranks, through torch.distributed: NCCL or RCCL on GPUs, and else gloo."""

import os
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.nn import functional

# Ranks may finish loading hours apart. Whoever drives them notices a hang long before this.
_TIMEOUT = timedelta(hours=24)
# PyTorch renamed it after 2.11, and warns of the old name.
_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


def join(rendezvous: str, interface: str | None, rank: int, ranks: int, gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)
    if ranks == 1:
        return
    for library in ("GLOO", "NCCL") if interface else ():
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", str(interface))
    distributed.init_process_group(
        "gloo" if gpu is None else "nccl",
        init_method=rendezvous,
        timeout=_TIMEOUT,
        rank=rank,
        world_size=ranks,
        device_id=None if gpu is None else torch.device("cuda", gpu),
    )


def all_reduce(x: Tensor) -> Tensor:
    x = x.contiguous()
    distributed.all_reduce(x)
    return x


def all_gather(x: Tensor, width: int) -> Tensor:
    """Gathers all ranks' columns side by side. The last rank may have fewer than the others."""
    ranks = distributed.get_world_size()
    own = functional.pad(x, (0, -(-width // ranks) - x.shape[1]))
    stacked = gather_rows(own).view(ranks, *own.shape)
    return stacked.transpose(0, 1).flatten(1)[:, :width].contiguous()


def gather_rows(x: Tensor) -> Tensor:
    """Gathers all ranks' rows, one rank below the other."""
    stacked = x.new_empty((distributed.get_world_size() * len(x), x.shape[1]))
    _gather(stacked, x.contiguous())
    return stacked


def all_to_all_rows(x: Tensor) -> Tensor:
    """Sends each rank its equal share of this rank's rows, and returns the shares that arrive."""
    distributed.all_to_all_single(arrived := torch.empty_like(x), x)
    return arrived


def wait_for_watchdog() -> None:
    """Waits until NCCL's watchdog has seen every collective end. Before ROCm 7.2.1, its polling
    during a graph's capture kills the process."""
    if distributed.is_initialized() and distributed.get_backend() == "nccl":
        distributed.group.WORLD._wait_for_pending_works()


def all_reduce_min(number: int, place: torch.device) -> int:
    """Returns the smallest of all the ranks' numbers."""
    if not distributed.is_initialized():
        return number
    numbers = torch.tensor([number], device=place)
    distributed.all_reduce(numbers, distributed.ReduceOp.MIN)
    return int(numbers)
