"""Taking rows to the ranks that have their experts, and bringing the results home.

A row goes to a rank once, however many of its experts are there. How many go where is known only
on the device, so the host waits for that in each layer, and such a pass cannot be captured.
"""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn import functional

from finback.graph.ops import AllToAll
from finback.quant.small_floats import E2M1

Local = Callable[[Tensor, Tensor, Tensor], Tensor]  # this rank's experts: rows, choices, weights

_FP4_BLOCK, _FP8_BLOCK = 32, 128


def dispatch_and_combine(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    held: int,
    local: Local,
    all_to_all: AllToAll,
    wide: torch.dtype,
) -> Tensor:
    """The weighted sum of each row's experts, in fp32. Each rank has `held` of them, in order."""
    homes = torch.arange(distributed.get_world_size(), device=x.device)[:, None, None]
    there = chosen.div(held, rounding_mode="floor") == homes  # [rank, row, choice]
    targets, rows = there.any(2).nonzero(as_tuple=True)
    sizes = torch.bincount(targets, minlength=len(homes))
    distributed.all_to_all_single(arriving := torch.empty_like(sizes), sizes)
    sent, received = sizes.tolist(), arriving.tolist()

    theirs = torch.where(there[targets, rows], chosen[rows] % held, -1).int()
    encoded = to_fp4(x) if all_to_all.fp4_dispatch else [x.to(wide)]
    parts = _swap([theirs, weights[rows], *(part[rows] for part in encoded)], sent, received)
    remote_rows = from_fp4(parts[2], parts[3], x.shape[1]) if all_to_all.fp4_dispatch else parts[2]
    results = local(remote_rows.to(x.dtype), *parts[:2]) if len(remote_rows) else remote_rows

    parts = _swap(to_fp8(results) if all_to_all.fp8_combine else [results.to(wide)], received, sent)
    returned = (
        from_fp8(parts[0], parts[1], x.shape[1]) if all_to_all.fp8_combine else parts[0].float()
    )
    total = torch.zeros_like(x, dtype=torch.float32)
    for own, result in zip(rows.split(sent), returned.split(sent), strict=True):
        total[own] += result  # rank by rank, so that the sum has one order
    return total


def _swap(parts: list[Tensor], sent: list[int], received: list[int]) -> list[Tensor]:
    """All parts of a row travel together, as bytes."""
    widths = [part.shape[1] * part.element_size() for part in parts]
    packed = [_cast(part, torch.uint8) for part in parts]
    arrived = packed[0].new_empty((sum(received), sum(widths)))
    distributed.all_to_all_single(arrived, torch.cat(packed, 1), received, sent)
    return [
        _cast(data, part.dtype) for data, part in zip(arrived.split(widths, 1), parts, strict=True)
    ]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    width = x.shape[1] * x.element_size() // dtype.itemsize
    if not len(x):
        return x.new_empty((0, width), dtype=dtype)
    return x.flatten().clone().view(dtype).view(len(x), width)


def _blocks(x: Tensor, size: int) -> Tensor:
    return functional.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))


def to_fp4(x: Tensor) -> list[Tensor]:
    """MXFP4: two codes to a byte, and an exponent for each block. The scale is Quark's."""
    blocks, levels = _blocks(x, _FP4_BLOCK), torch.tensor(E2M1[:8], device=x.device)
    exponents = ((blocks.abs().amax(2).view(torch.int32) + (1 << 21) >> 23) - 2).clamp(1, 254)
    scaled = blocks / torch.exp2(exponents - 127.0)[..., None]
    codes = torch.bucketize(scaled.abs(), (levels[1:] + levels[:-1]) / 2) + 8 * (scaled < 0)
    return [(codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).byte(), exponents.byte()]


def from_fp4(packed: Tensor, exponents: Tensor, width: int) -> Tensor:
    values = torch.tensor(E2M1, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], 2).flatten(1).long()
    scales = torch.exp2(exponents - 127.0).repeat_interleave(_FP4_BLOCK, 1)
    return (values[codes] * scales)[:, :width]


def to_fp8(x: Tensor) -> list[Tensor]:
    blocks = _blocks(x, _FP8_BLOCK)
    scales = blocks.abs().amax(2).clamp(min=1e-12) / 448
    codes = (blocks / scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn)
    return [codes, scales]


def from_fp8(codes: Tensor, scales: Tensor, width: int) -> Tensor:
    return (codes.float() * scales.repeat_interleave(_FP8_BLOCK, 1))[:, :width]
