"""Each operation in plain torch: what a CPU runs, and what defines the kernel of the same name."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.noise import gumbel
from finback.runners.torch.weights import Matrix

NOT_FINITE, NOTHING_ALLOWED = -1, -2  # what `draw` gives in place of a token
_DECODED_AT_ONCE = 1 << 22  # weights


def decode(matrix: Matrix) -> Tensor:
    """The weights in fp32."""
    if matrix.scales is None:
        return matrix.data.float()
    codes, bits = matrix.data, matrix.encoding.bits
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    zeros = 2 ** (bits - 1) if matrix.zeros is None else matrix.zeros[..., None]
    blocks = (codes.view(*matrix.scales.shape, -1).float() - zeros) * matrix.scales[..., None]
    return blocks.flatten(1)[:, : matrix.columns]


def embed(table: Matrix, inputs: Inputs) -> Tensor:
    """In fp32, as the residual stream is throughout. A draw that failed reads as token 0."""
    earlier = inputs.drawn[(~inputs.tokens).clamp(min=0)].clamp(min=0)
    return decode(table[torch.where(inputs.tokens < 0, earlier, inputs.tokens)])


def norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """x + branch, and its RMS norm over each run of as many columns as the weight has."""
    total = x if branch is None else x.float() + branch
    runs = total.float().unflatten(1, (-1, len(weight)))
    return total, functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(1).to(dtype)


def linear(
    x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, gated: bool = False
) -> Tensor:
    """With `gated`, the matrix has a gate's rows and an up's in turns, and this is their SwiGLU."""
    if matrix.data.dtype == x.dtype == dtype:
        y = x @ matrix.data.T
    else:
        step, wide = max(1, _DECODED_AT_ONCE // matrix.columns), x.float()
        parts = (matrix[start : start + step] for start in range(0, len(matrix), step))
        y = torch.cat([wide @ decode(part).T for part in parts], 1)
    if bias is not None:
        y = y + bias
    return (swiglu(y[:, 0::2], y[:, 1::2]) if gated else y).to(dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up).to(up.dtype)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, frequencies: Tensor, gain: float, cache: Tensor, inputs: Inputs
) -> Tensor:
    """Returns the turned queries. The cache is [page, keys or values, head, position, column]."""
    angles = (inputs.positions[:, None] * frequencies)[:, None]
    cos, sin, size = angles.cos() * gain, angles.sin() * gain, cache.shape[-1]

    def turned(x: Tensor) -> Tensor:
        first, second = x.unflatten(1, (-1, size)).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    real = inputs.slots >= 0
    slots, entries = inputs.slots[real], torch.stack([turned(k), v.unflatten(1, (-1, size))], 1)
    cache[slots // PAGE, :, :, slots % PAGE] = entries[real].to(cache.dtype)
    return turned(q).flatten(1).to(q.dtype)


def attention(q: Tensor, cache: Tensor, scale: float, inputs: Inputs) -> Tensor:
    kv_heads, size = cache.shape[2], cache.shape[-1]
    out, positions = torch.zeros_like(q), inputs.positions.tolist()
    spans = pairwise(inputs.row_starts.tolist())
    for (start, stop), table in zip(spans, inputs.page_starts.tolist(), strict=True):
        if length := positions[stop - 1] + 1:
            pages = cache[inputs.pages[table : table + math.ceil(length / PAGE)]]
            keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, None, :length].float()
            queries = q[start:stop].view(stop - start, kv_heads, -1, size).permute(1, 2, 0, 3)
            later = torch.arange(length, device=q.device) > inputs.positions[start:stop, None]
            scores = (queries.float() @ keys.mT * scale).masked_fill(later, -math.inf)
            out[start:stop] = (scores.softmax(-1) @ values).permute(2, 0, 1, 3).flatten(1)
    return out


def draw(logits: Tensor, scores: Tensor, settings: Tensor, keys: Tensor, out: Tensor) -> None:
    """Gumbel-max over the scores that top-p and min-p leave. The logits are only checked.

    A row of settings is a temperature, a top-p and a min-p; `keys` seed each row's noise.
    """
    tokens = scores.argmax(1)
    for row, (temperature, top_p, min_p) in enumerate(settings.tolist()):
        if not temperature:
            continue
        scaled = (scores[row] - scores[row].max()) / temperature
        weights = scaled.exp()
        allowed = weights >= min_p
        if top_p < 1:
            ranked = weights.sort(descending=True).values
            reached = ranked.double().cumsum(0)
            allowed &= weights >= ranked[(reached[:-1] < top_p * reached[-1]).sum()]
        paces = scaled + gumbel(keys[row], len(scaled))
        tokens[row] = paces.masked_fill(~allowed, -math.inf).argmax()
    tokens[scores.amax(1) == -math.inf] = NOTHING_ALLOWED
    tokens[~logits.isfinite().all(1)] = NOT_FINITE
    out.copy_(tokens)
