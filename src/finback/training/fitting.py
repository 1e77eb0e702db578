"""Trains a draft head on a model's distributions and hidden states, within a time limit."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from finback.training.examples import DEPTH, Examples
from finback.training.network import Network

_BATCH = 512  # first drafts; half of those go on to each further depth
_MAX_EPOCHS = 12  # beyond which the head only learns its examples by heart
_LEARNING_RATE, _WARM_UP, _WEIGHT_DECAY = 1e-3, 0.03, 0.3
_DROPOUT = 0.2
_STATE_WEIGHT = 2.0  # of the next hidden state's loss, beside the cross-entropy
# A sampled softmax: a step scores the commonest tokens, its own targets and some of the rest.
_COMMON, _SCORED = 1536, 3072


def training_dtype(device: torch.device) -> torch.dtype:
    """Returns bf16 if the device supports it in hardware, and fp32 otherwise.

    Emulated bf16 is slower than fp32.
    """
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return torch.bfloat16 if has_bf16 else torch.float32


class _Dropout:
    """Dropout whose masks are random slices of one precomputed tensor.

    Drawing new masks would take a CPU a tenth of each step.
    """

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._pool = ((torch.rand(2 * size) > _DROPOUT) / (1 - _DROPOUT)).to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        start = int(torch.randint(len(self._pool) - x.numel(), ()))
        return x * self._pool[start : start + x.numel()].view(x.shape)


def fit(network: Network, examples: Examples, seconds: float, done: float = 0) -> Iterator[float]:
    """Trains the network, and yields the progress from 0 to 1 after each step.

    Training ends after `seconds` or _MAX_EPOCHS. `done` is the progress to resume from.
    """
    device, dtype = network.logit_bias.device, examples.states.dtype
    groups = [
        {"params": [p for p in network.parameters() if (p.ndim > 1) == decays], "weight_decay": wd}
        for decays, wd in ((True, _WEIGHT_DECAY), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    drop = _Dropout(_BATCH * examples.states[0].numel() * 2, dtype, device)
    output = examples.output.to(device, dtype)
    began, resumed, batches = time.monotonic(), done, math.ceil(len(examples.starts) / _BATCH)
    epochs = (examples.starts[torch.randperm(len(examples.starts))] for _ in range(_MAX_EPOCHS))
    for step, starts in enumerate((own for each in epochs for own in each.split(_BATCH)), 1):
        for group in optimizer.param_groups:
            warmth = min(1, max(done - resumed, _WARM_UP / 20) / _WARM_UP)
            group["lr"] = _LEARNING_RATE * warmth * min(1, 1.3 * (1 - done))
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = _loss(network, examples, starts, output, drop)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        spent = max((time.monotonic() - began) / seconds, step / (batches * _MAX_EPOCHS))
        yield (done := min(resumed + spent, 1))
        if done == 1:
            return


def _loss(
    network: Network, examples: Examples, starts: Tensor, output: Tensor, drop: _Dropout
) -> Tensor:
    device = output.device
    states = examples.states[starts].to(device)
    state, context, predicted, rows = states[:, -1], states[:, :-1].flatten(1), [], []
    for depth in range(DEPTH):
        own = starts[: max(len(starts) >> depth, 1)] + depth
        token = examples.embeddings[examples.embedding_rows[own]].to(device)
        state, context = state[: len(own)], context[: len(own)]
        state, context = network(state, token, context, drop, is_first=depth == 0)
        predicted.append(state)
        rows.append(own + 1)
    state, following = torch.cat(predicted), torch.cat(rows)
    targets = examples.targets[following].to(device)
    # Where the model chose a token outside the vocabulary, its shares within it mean little.
    shares = (examples.shares[following] * examples.in_vocabulary[following, None]).to(device)
    scored, offsets = _scored_tokens(targets[shares > 0.02], len(output))
    places = torch.full((len(output),), -1, device=device)
    places[scored] = torch.arange(len(scored), device=device)
    logprobs = (network.logits(state, output, scored) + offsets).log_softmax(1)
    own_places = places[targets]
    entropy = -(logprobs.gather(1, own_places.clamp(min=0)) * shares * (own_places >= 0)).sum(1)
    wanted = examples.states[following, -1].to(device)
    return entropy.mean() + _STATE_WEIGHT * smooth_l1_loss(state.float(), wanted.float())


def _scored_tokens(targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Chooses the tokens for a sampled softmax, and returns them with an offset for each logit.

    The targets and the first _COMMON tokens are taken first, and the others at random. The offsets
    weight the random ones so that they stand for the rest of the vocabulary.
    """
    needed = torch.arange(vocabulary, device=targets.device) < _COMMON
    needed[targets] = True
    scored = (torch.rand(vocabulary, device=needed.device) + needed).topk(min(_SCORED, vocabulary))
    sampled = ~needed[scored.indices]
    return scored.indices, sampled * (
        (~needed).sum().clamp(min=1) / sampled.sum().clamp(min=1)
    ).log()
