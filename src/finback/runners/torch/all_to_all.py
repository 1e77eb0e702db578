"""Expert parallelism: dispatches rows to the ranks that hold their experts, and combines the
results.

Every rank sends the same number of rows, padded if need be, and receives the rows of all. So no
size depends on the routing, the host never waits, and a CUDA graph can be captured.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from finback.graph.ops import AllToAll
from finback.runners.torch import collectives
from finback.runners.torch.plain.small_floats import from_fp4, from_fp8, to_fp4, to_fp8

Local = Callable[[Tensor, Tensor, Tensor], Tensor]  # this rank's experts: rows, choices, weights

_FP8_BLOCK = 128


def dispatch_and_combine(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    capacity: int,
    local: Local,
    all_to_all: AllToAll,
    wide: torch.dtype,
) -> Tensor:
    """Returns the weighted sum of each row's experts over all ranks, in fp32."""
    (count, width), dtype = x.shape, x.dtype
    if padding := capacity - count:
        x, weights = (functional.pad(each, (0, 0, 0, padding)) for each in (x, weights))
        chosen = functional.pad(chosen, (0, 0, 0, padding), value=-1)
    encoded = to_fp4(x) if all_to_all.fp4_dispatch else (x.to(wide),)
    chosen, weights, *parts = _together(collectives.gather_rows, chosen, weights, *encoded)
    rows = from_fp4(*parts)[:, :width] if all_to_all.fp4_dispatch else parts[0]
    results = local(rows.to(dtype), chosen, weights)
    if all_to_all.fp8_combine:
        returned = from_fp8(*_together(collectives.all_to_all_rows, *to_fp8(results, _FP8_BLOCK)))
    else:
        returned = collectives.all_to_all_rows(results.to(wide))
    by_rank = returned.unflatten(0, (-1, capacity))[:, :count, :width]
    return by_rank.sum(0, dtype=torch.float32)


def _together(collective: Callable[[Tensor], Tensor], *parts: Tensor) -> list[Tensor]:
    """Runs one collective for several tensors, by packing each row's parts together as bytes."""
    packed = [part.contiguous().view(torch.uint8) for part in parts]
    arrived = collective(torch.cat(packed, 1)).split([each.shape[1] for each in packed], 1)
    return [
        data.flatten().clone().view(part.dtype).view(len(data), -1)
        for data, part in zip(arrived, parts, strict=True)
    ]
