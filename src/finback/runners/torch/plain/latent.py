"""Latent attention, absorbed: one head of keys, whose first columns are also the values."""

import torch
from torch import Tensor
from torch.nn import functional

from finback.graph.ops import LatentAttention
from finback.runners.torch.inputs import Inputs
from finback.runners.torch.plain.paged_attention import attend, sequences, turned, write


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    weight: Tensor,
    frequencies: Tensor,
    node: LatentAttention,
    cache: Tensor,
    inputs: Inputs,
) -> Tensor:
    """Returns `q`, the queries' rotary parts as [row, head, column], turned.

    The cache is [page, position, the normalised latent | the turned key].
    """

    def rope(x: Tensor) -> Tensor:
        if node.latent.interleaved:  # queries and keys are reordered alike, so no score changes
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        return turned(x, frequencies, node.rope.gain, inputs)

    rank = node.latent.rank
    latent = functional.rms_norm(kv[:, :rank].float(), (rank,), weight, node.epsilon)
    write(cache, torch.cat([latent, rope(kv[:, None, rank:])[:, 0]], 1), inputs)
    return rope(q).to(q.dtype)


def latent_attention(
    absorbed: Tensor, rotary: Tensor, cache: Tensor, scale: float, inputs: Inputs
) -> Tensor:
    """From the two parts of the queries to each head's mean of latents: [row, head, column]."""
    out, queries = torch.zeros_like(absorbed), torch.cat([absorbed, rotary], 2).transpose(0, 1)
    for rows, keys in sequences(cache, inputs):
        latents = keys[:, : out.shape[2]]
        found = attend(queries[:, rows], keys, latents, scale, inputs.positions[rows])
        out[rows] = found.transpose(0, 1)
    return out
