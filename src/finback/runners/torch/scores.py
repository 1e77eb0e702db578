"""Logits processing: penalties, bias, bans, grammar masks and top-k."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finback.runners.base import SamplerInput
from finback.runners.torch.device import Device


def adjusted(logits: Tensor, inputs: Sequence[SamplerInput], device: Device) -> Tensor:
    """Returns the logits with penalties, logit bias, bans and grammar masks applied.

    `logits` is never changed. If there is nothing to apply, it is returned without a copy.
    """
    width, numbered = logits.shape[1], list(enumerate(inputs))
    penalizes = any(len(each.history) for each in inputs)
    biases = {row * width + t: b for row, each in numbered for t, b in each.sampling.logit_bias}
    bans = [each.banned + np.int64(row * width) for row, each in numbered if len(each.banned)]
    masks = {row: each.mask for row, each in numbered if each.mask is not None}
    if not (penalizes or biases or bans or masks):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    if penalizes or biases:
        offsets = torch.zeros_like(flat := scores.view(-1))
        if penalizes:
            _add_penalties(flat, offsets, inputs, device)
        if biases:
            places = device.send(np.array(list(biases)))
            added = device.send(np.array(list(biases.values()), np.float64))
            offsets[places] = (offsets[places] + added).float()
        flat += offsets
    if bans:
        scores.view(-1).index_fill_(0, device.send(np.concatenate(bans, dtype=np.int64)), -math.inf)
    if masks:
        words = np.zeros((len(masks), -(-width // 32)), np.int32)
        for row, mask in zip(words, masks.values(), strict=True):
            row[: len(mask)] = mask[: len(row)]
        bits = torch.arange(32, dtype=torch.int32, device=device.place)
        banned = (device.send(words)[..., None] >> bits & 1).flatten(1)[:, :width] == 0
        rows = device.send(np.array(list(masks)))
        scores[rows] = scores[rows].masked_fill(banned, -math.inf)
    return scores


def within_top_k(scores: Tensor, inputs: Sequence[SamplerInput], device: Device) -> Tensor:
    """Returns the scores with -inf outside each row's top-k. Ties go to the lowest tokens."""
    limits = {
        row: each.sampling.top_k
        for row, each in enumerate(inputs)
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


def _add_penalties(
    scores: Tensor, offsets: Tensor, inputs: Sequence[SamplerInput], device: Device
) -> None:
    """Applies the repetition penalty to `scores`, and writes the others into `offsets`.

    Both are flat. The host only concatenates the histories, and the device counts their tokens.
    """
    tokens = device.send(np.concatenate([each.history for each in inputs]))
    lengths = np.array([len(each.history) for each in inputs])
    reply_starts = lengths.cumsum() - lengths + [each.prompt_length for each in inputs]
    settings = [
        (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
        for s in (each.sampling for each in inputs)
    ]
    rows = torch.repeat_interleave(device.send(lengths), output_size=len(tokens))
    repetition, presence, frequency = device.send(np.array(settings, np.float64))[rows].T
    places = rows * (len(scores) // len(inputs)) + tokens
    in_reply = torch.arange(len(tokens), device=device.place) >= device.send(reply_starts)[rows]
    counts = offsets.index_add_(0, places, in_reply.float())[places]
    # A token that occurs twice is written twice with the same value, so the order cannot matter.
    offsets[places] = (-presence * (counts > 0) - frequency * counts).float()
    old, repetition = scores[places], repetition.float()
    scores[places] = torch.where(old > 0, old / repetition, old * repetition)
