"""Causal attention over the paged cache."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from finback.runners.torch.inputs import PAGE, Inputs

_E4M3 = torch.float8_e4m3fn


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, frequencies: Tensor, gain: float, cache: Tensor, inputs: Inputs
) -> Tensor:
    """Returns the turned queries. The cache is [page, keys or values, head, position, column]."""
    q, k, v = (x.unflatten(1, (-1, cache.shape[-1])) for x in (q, k, v))
    write(cache, torch.stack([turned(k, frequencies, gain, inputs), v], 1), inputs)
    return turned(q, frequencies, gain, inputs).flatten(1).to(q.dtype)


def attention(q: Tensor, cache: Tensor, scale: float, inputs: Inputs) -> Tensor:
    out, heads = torch.zeros_like(q), (cache.shape[2], -1, cache.shape[-1])
    for rows, (keys, values) in sequences(cache, inputs):
        queries = q[rows].unflatten(1, heads).permute(1, 2, 0, 3)
        found = attend(queries, keys[:, None], values[:, None], scale, inputs.positions[rows])
        out[rows] = found.permute(2, 0, 1, 3).flatten(1)
    return out


def turned(x: Tensor, frequencies: Tensor, gain: float, inputs: Inputs) -> Tensor:
    """Rope on [row, head, column], in fp32. A column is paired with that in the other half."""
    angles = (inputs.positions[:, None] * frequencies)[:, None]
    cos, sin, (first, second) = angles.cos() * gain, angles.sin() * gain, x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def write(cache: Tensor, entries: Tensor, inputs: Inputs) -> None:
    """Each row's entries, into pages whose last two axes are position and column."""
    if cache.itemsize == 1:
        most = torch.finfo(_E4M3).max
        codes = entries.clamp(-most, most).to(_E4M3).view(torch.uint8)
        cache, entries = cache.view(torch.uint8), codes.masked_fill(codes == 0x80, 0)
    real = inputs.slots >= 0
    slots = inputs.slots[real]
    cache.movedim(-2, 1)[slots // PAGE, slots % PAGE] = entries[real].to(cache.dtype)


def sequences(cache: Tensor, inputs: Inputs) -> Iterator[tuple[slice, Tensor]]:
    """The rows of each that is not padding, and all that it has cached, as one page in fp32."""
    positions, spans = inputs.positions.tolist(), pairwise(inputs.row_starts.tolist())
    for (start, stop), table in zip(spans, inputs.page_starts.tolist(), strict=True):
        if length := positions[stop - 1] + 1:
            own = inputs.pages[table : table + math.ceil(length / PAGE)]
            pages = cache.view(torch.uint8)[own].view(_E4M3) if cache.itemsize == 1 else cache[own]
            yield slice(start, stop), pages.float().movedim(0, -3).flatten(-3, -2)[..., :length, :]


def attend(q: Tensor, keys: Tensor, values: Tensor, scale: float, positions: Tensor) -> Tensor:
    later = torch.arange(keys.shape[-2], device=q.device) > positions[:, None]
    return (q.float() @ keys.mT * scale).masked_fill(later, -math.inf).softmax(-1) @ values
