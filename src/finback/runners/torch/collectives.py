"""What ranks say to one another, through torch.distributed: NCCL or RCCL on GPUs, else gloo."""

import os
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.nn import functional

# Ranks may finish loading hours apart. Whoever drives them notices a hang long before this.
_PATIENCE = timedelta(hours=24)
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
        timeout=_PATIENCE,
        rank=rank,
        world_size=ranks,
        device_id=None if gpu is None else torch.device("cuda", gpu),
    )


def all_reduce(x: Tensor) -> Tensor:
    x = x.contiguous()
    distributed.all_reduce(x)
    return x


def all_gather(x: Tensor, width: int) -> Tensor:
    """Side by side. The last rank may have fewer columns than the others."""
    ranks = distributed.get_world_size()
    own = functional.pad(x, (0, -(-width // ranks) - x.shape[1])).contiguous()
    stacked = own.new_empty((ranks * len(own), own.shape[1]))
    _gather(stacked, own)
    return stacked.view(ranks, *own.shape).transpose(0, 1).flatten(1)[:, :width].contiguous()


def least(number: int, place: torch.device) -> int:
    """Of all the ranks' numbers."""
    numbers = torch.tensor([number], device=place)
    distributed.all_reduce(numbers, distributed.ReduceOp.MIN)
    return int(numbers)
