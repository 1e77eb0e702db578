"""no_repeat_ngram_size bans the tokens that transformers' processor does."""

import numpy as np
import pytest

from finback.engine.batching import sampler_input
from finback.engine.request import Request
from finback.runners.base import Sampling


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_the_same_tokens_are_banned_after_any_drafts(size):
    import torch
    from transformers import NoRepeatNGramLogitsProcessor

    random, theirs = np.random.default_rng(size), NoRepeatNGramLogitsProcessor(size)
    for length in range(1, 150):
        tokens = random.choice(4, length, p=[0.7, 0.1, 0.1, 0.1]).tolist()
        known = max(1, length - length % 3)
        request = Request(tokens[:known], Sampling(no_repeat_ngram_size=size), max_tokens=9)
        scores = theirs(torch.tensor([tokens]), torch.zeros(1, 4))[0]
        banned = sampler_input(request, tokens[known:]).banned
        assert set(banned.tolist()) == set(np.flatnonzero(scores.isinf()).tolist())
