"""Multi-head latent attention (MLA) in its absorbed form, in plain PyTorch.

The form has a single KV head, whose value is the leading part of its key.
"""

import torch
from torch import Tensor
from torch.nn import functional

from finback.graph.ops import Latent, LatentAttention
from finback.runners.torch.inputs import Inputs
from finback.runners.torch.plain.paged_attention import apply_rope, attend, tiles, write


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    weight: Tensor,
    frequencies: Tensor,
    node: LatentAttention,
    cache: Tensor,
    inputs: Inputs,
) -> Tensor:
    """Caches each row's latent, and returns the queries' rotary parts `q` with RoPE applied.

    `q` is [row, head, column]. The cache is [page, position, normalised latent | rotated key].
    """

    def rope(x: Tensor) -> Tensor:
        if node.latent.interleaved:  # queries and keys are reordered alike, so no score changes
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        return apply_rope(x, frequencies, node.rope.gain, inputs)

    rank = node.latent.rank
    latent = functional.rms_norm(kv[:, :rank].float(), (rank,), weight, node.epsilon)
    write(cache, torch.cat([latent, rope(kv[:, None, rank:])[:, 0]], 1), inputs)
    return rope(q).to(q.dtype)


def latent_attention(
    q: Tensor, rotary: Tensor, up: Tensor, cache: Tensor, latent: Latent, inputs: Inputs
) -> Tensor:
    """Computes MLA. `q` and `rotary` are [row, head, column], and `up` is [head, key | value,
    rank].

    Each head's query is projected into the latent space, and its result is projected back.
    """
    keys, values = up.split([latent.nope_dim, latent.value_dim], 1)
    absorbed = by_head(q, keys)
    found, queries = torch.zeros_like(absorbed), torch.cat([absorbed, rotary], 2).transpose(0, 1)
    for rows, cached, hidden in tiles(cache, inputs):
        own = attend(queries[:, rows], cached, cached[:, : latent.rank], latent.scale, hidden, None)
        found[rows] = own.transpose(0, 1)
    return by_head(found, values.mT).flatten(1)


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies [row, head, in] by [head, in, out], without copying either."""
    out = x.new_empty((*x.shape[:2], matrices.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
