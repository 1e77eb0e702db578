"""Row-wise operations: embedding, RMS norm and SwiGLU."""

import torch
from torch import Tensor
from torch.nn import functional

from finback.graph.ops import Clamp
from finback.runners.torch.inputs import Inputs
from finback.runners.torch.plain.tiles import decode
from finback.runners.torch.weights import Matrix


def embed(table: Matrix, inputs: Inputs) -> Tensor:
    """Returns the tokens' embeddings in fp32, which is the type of the residual stream."""
    return decode(table, inputs.known_tokens())


def norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns x + branch, and its RMS norm over each group of len(weight) columns."""
    total = x if branch is None else x.float() + branch
    runs = total.float().unflatten(1, (-1, len(weight)))
    return total, functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(1).to(dtype)


def swiglu(gate: Tensor, up: Tensor, clamp: Clamp | None = None) -> Tensor:
    if clamp is None:
        return (functional.silu(gate.float()) * up).to(up.dtype)
    gate, within = gate.float().clamp(max=clamp.limit), up.float().clamp(-clamp.limit, clamp.limit)
    return (gate * (clamp.slope * gate).sigmoid() * (within + 1)).to(up.dtype)
