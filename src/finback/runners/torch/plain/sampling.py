"""Samples a token from each row of scores."""

import math

from torch import Tensor

from finback.runners.torch.noise import gumbel

NOT_FINITE, NOTHING_ALLOWED = -1, -2  # what `sample` gives in place of a token


def sample(logits: Tensor, scores: Tensor, settings: Tensor, keys: Tensor, out: Tensor) -> None:
    """Samples by Gumbel-max within top-p and min-p. The logits are only checked for being finite.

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
        perturbed = scaled + gumbel(keys[row], len(scaled))
        tokens[row] = perturbed.masked_fill(~allowed, -math.inf).argmax()
    tokens[scores.amax(1) == -math.inf] = NOTHING_ALLOWED
    tokens[~logits.isfinite().all(1)] = NOT_FINITE
    out.copy_(tokens)
