"""Routed experts."""

import math

import torch
from torch import Tensor

from finback.graph.ops import Routing
from finback.runners.torch.plain.matmul import linear
from finback.runners.torch.weights import Matrix


def route(
    scores: Tensor, bias: Tensor, routing: Routing, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights. A row of padding has only expert -1."""

    def ranked(x: Tensor) -> Tensor:
        return x.argsort(dim=1, descending=True, stable=True)  # of equals, the lowest first

    gates = scores.softmax(1) if routing.softmax else scores.sigmoid()
    groups = (gates.nan_to_num(0) + bias).unflatten(1, (routing.groups, -1))
    merits = groups.topk(min(2, groups.shape[2])).values.sum(2)
    closed = ranked(merits)[:, routing.kept_groups :, None].expand(-1, -1, groups.shape[2])
    chosen = ranked(groups.scatter(1, closed, -math.inf).flatten(1))[:, : routing.chosen]
    weights = gates.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if positions is not None:
        chosen = chosen.masked_fill(positions[:, None] < 0, -1)
    return chosen.int().contiguous(), weights * routing.gain


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, shared: Tensor
) -> Tensor:
    """`shared`, plus the weighted outputs of each row's experts."""
    total = shared.to(torch.float32, copy=True)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        hidden = linear(x[rows], gate_up.of_expert(expert), None, x.dtype, gated=True)
        y = linear(hidden, down.of_expert(expert), None, x.dtype)
        total[rows] += y * weights[rows, ranks, None]
    return total.to(x.dtype)
