"""From logits to the scores that tokens are sampled by: penalties, bias, masks and top-k."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finback.quant.encoding import Floats
from finback.runners.base import Mask, SamplerInput
from finback.runners.torch.device import Device


def adjusted(
    logits: Tensor, to_sample: Sequence[SamplerInput], masks: Mapping[int, Mask], device: Device
) -> Tensor:
    """The logits themselves, where there is nothing to change."""
    edits = {
        row: _edits(each)
        for row, each in enumerate(to_sample)
        if len(each.history) or len(each.banned) or each.sampling.logit_bias
    }
    if not edits and not masks:
        return logits
    scores, width = logits.clone(memory_format=torch.contiguous_format), logits.shape[1]
    if edits:
        # A place comes once, so the order of the writes cannot matter.
        places = device.send(np.concatenate([row * width + t for row, (t, _) in edits.items()]))
        penalty, offset = device.send(np.concatenate([each for _, each in edits.values()], 1))
        old = scores.view(-1)[places]
        scores.view(-1)[places] = torch.where(old > 0, old / penalty, old * penalty) + offset
    if masks:
        words = np.zeros((len(masks), -(-width // 32)), np.int32)
        for row, mask in zip(words, masks.values(), strict=True):
            row[: len(mask)] = mask[: len(row)]
        bits = torch.arange(32, dtype=torch.int32, device=device.place)
        banned = (device.send(words)[..., None] >> bits & 1).flatten(1)[:, :width] == 0
        rows = device.send(np.array(list(masks)))
        scores[rows] = scores[rows].masked_fill(banned, -math.inf)
    return scores


def within_top_k(scores: Tensor, to_sample: Sequence[SamplerInput], device: Device) -> Tensor:
    """Of equal scores, the lowest tokens stay."""
    limits = {
        row: each.sampling.top_k
        for row, each in enumerate(to_sample)
        if each.sampling.temperature and 0 < each.sampling.top_k < scores.shape[1]
    }
    if not limits:
        return scores
    rows, counts = device.send(np.array([list(limits), list(limits.values())]))
    limited, counts = scores[rows], counts[:, None]
    last = limited.topk(max(limits.values())).values.gather(1, counts - 1)
    above, level = limited > last, limited == last
    stays = above | level & (level.cumsum(1) <= counts - above.sum(1, keepdim=True))
    return scores.index_copy(0, rows, limited.masked_fill(~stays, -math.inf))


def _edits(each: SamplerInput) -> tuple[NDArray[np.int64], Floats]:
    """The tokens whose scores change, and for each its repetition penalty and what is added."""
    sampling = each.sampling
    biased = np.array([token for token, _ in sampling.logit_bias], np.int64)
    tokens, where = np.unique(
        np.concatenate([each.history, biased, each.banned]), return_inverse=True
    )
    history, biased, banned = np.split(where, np.cumsum([len(each.history), len(biased)]))
    penalty, offset = edits = np.ones((2, len(tokens)), np.float32)
    penalty[history] = sampling.repetition_penalty
    said = np.bincount(history[each.prompt_length :], minlength=len(tokens))
    offset[:] = -sampling.presence_penalty * (said > 0) - sampling.frequency_penalty * said
    offset[biased] += [bias for _, bias in sampling.logit_bias]
    offset[banned] = -math.inf
    return tokens, edits
