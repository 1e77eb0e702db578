"""Converts recorded replies into training tensors for a draft head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finback.errors import FinbackError
from finback.formats.base import Weights
from finback.models.heads.trained import EPSILON
from finback.models.llama import EMBEDDING, Llama
from finback.training.recording import Recording

DEPTH = 3  # drafts in a row that the head is trained to make

_VOCABULARY = 8192  # the commonest tokens, which cover over nine tenths of unseen replies
_TARGETS = 8  # of the model's likeliest tokens at each position
_TEMPERATURE = 0.8  # of the model's distribution that the head learns


class Examples:
    """The training examples of a draft head, as tensors.

    Row i holds the hidden states at one position and the token that was sampled from them. The
    first state is that position's embedding, which needs no recording. All are normalised and then
    scaled by channel, as the head's first norms will do.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        config: Llama,
        weights: Weights,
        vocabulary: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        lengths = [len(each.states) for each in recordings]
        left = np.concatenate([np.arange(length)[::-1] for length in lengths or [0]])
        self.starts = torch.from_numpy(np.flatnonzero(left >= DEPTH))
        if not len(self.starts):
            raise FinbackError("The model wrote too little to learn from. Raise --minutes.")
        sampled = np.concatenate([each.tokens[1:] for each in recordings])
        counts = np.bincount(sampled, minlength=vocabulary)[:vocabulary]
        # Among tokens that never occurred, low ids are the commoner ones.
        self.tokens = np.argsort(-counts, kind="stable")[:_VOCABULARY].astype(np.int32)
        self.in_vocabulary = torch.from_numpy(np.isin(sampled, self.tokens))

        seen = np.unique(np.concatenate([each.tokens for each in recordings]))
        embeddings = _normalised(_rows(weights, EMBEDDING, seen.tolist()))
        self.embeddings = embeddings.to(dtype)
        self.embedding_rows = torch.from_numpy(seen.searchsorted(sampled))

        def states_of(each: Recording, step: int = 1) -> Tensor:
            given = embeddings[seen.searchsorted(each.tokens[:-1:step])]
            joined = torch.cat([given, torch.from_numpy(each.states[::step]).float()], 1)
            return joined.unflatten(1, (-1, config.hidden_size))

        sizes = torch.cat([states_of(each, 16) for each in recordings])
        self.scales = _normalised(sizes).square().mean(0).clamp(min=EPSILON).rsqrt()
        output = _rows(weights, config.output_module, self.tokens.tolist())
        output -= output.mean(0)  # which changes no probability, and spares the quantiser
        final_size = sizes[:, -1].square().mean(1).sqrt().mean()
        self.output = output * final_size / self.scales[-1] / _TEMPERATURE

        self.states = torch.empty((len(sampled), *self.scales.shape), dtype=dtype)
        self.targets = torch.empty((len(sampled), _TARGETS), dtype=torch.int64)
        self.shares = torch.empty(self.targets.shape)
        teacher, start = (output / _TEMPERATURE).to(device, dtype), 0
        for each in recordings:
            rows, start = slice(start, start + len(each.states)), start + len(each.states)
            states = states_of(each).to(device)
            self.states[rows] = _normalised(states) * self.scales.to(device)
            logits, self.targets[rows] = (states[:, -1].to(dtype) @ teacher.T).topk(_TARGETS)
            self.shares[rows] = logits.float().softmax(1)


def _rows(weights: Weights, module: str, tokens: Sequence[int]) -> Tensor:
    rows = [weights.floats(f"{module}.weight", token, token + 1) for token in tokens]
    return torch.from_numpy(np.concatenate(rows))


def _normalised(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=EPSILON)
