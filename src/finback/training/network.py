"""The trained head in PyTorch. models/heads/trained.py builds the same network for the runners."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from finback.models.heads.trained import EPSILON, TOKENS, TrainedHeadConfig
from finback.training.examples import Examples

Dropout = Callable[[Tensor], Tensor]


class _Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, size: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), gain))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], eps=EPSILON) * self.weight.to(x.dtype)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = _Norm(width)
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, drop: Dropout) -> Tensor:
        h = self.norm(x)
        return x + self.down_proj(drop(silu(self.gate_proj(h)) * self.up_proj(h)))


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self, config: TrainedHeadConfig, examples: Examples) -> None:
        super().__init__()
        size, width = examples.scales.shape[1], config.width
        # The file has these three as one matrix. Apart, later drafts skip the taps.
        self.taps_proj = nn.Linear(len(config.layer_taps) * size, width, bias=False)
        self.state_proj = nn.Linear(size, width)
        self.token_proj = nn.Linear(size, width, bias=False)
        self.carry_norm, self.norm = _Norm(width, 0.3), _Norm(width)
        blocks = (_Block(width, config.intermediate_size) for _ in range(config.num_blocks))
        self.blocks = nn.ModuleList(blocks)
        self.state_skip, self.token_skip = _Norm(size, 0.1), _Norm(size, 0.0)
        self.out_proj = nn.Linear(width, size)
        self.logit_bias = nn.Parameter(torch.zeros(config.vocab_size))
        with torch.no_grad():
            self.out_proj.weight *= 0.1
            self.out_proj.bias.copy_(0.9 * examples.states[::64, -1].float().mean(0))

    def forward(
        self, state: Tensor, token: Tensor, context: Tensor, drop: Dropout, *, is_first: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the next final hidden state, and the head's own. `context` is the model's taps
        for the first draft, and the head's own last state for a later one."""
        x = self.taps_proj(drop(context)) if is_first else self.carry_norm(context)
        x = x + self.state_proj(drop(state)) + self.token_proj(token)
        for block in self.blocks:
            x = block(x, drop)
        return self.out_proj(self.norm(x)) + self.state_skip(state) + self.token_skip(token), x

    def logits(self, state: Tensor, output: Tensor, rows: Tensor) -> Tensor:
        return linear(state, output[rows]).float() + self.logit_bias[rows]

    def tensors(self, examples: Examples) -> dict[str, NDArray[Any]]:
        """Returns the tensors of the head's file."""
        own = {name: each.detach().cpu() for name, each in self.state_dict().items()}
        parts = [own.pop(f"{name}_proj.weight") for name in ("taps", "state", "token")]
        own |= {"fc.weight": torch.cat(parts, 1), "fc.bias": own.pop("state_proj.bias")}
        own |= {"lm_head.weight": examples.output, "lm_head.bias": own.pop("logit_bias")}
        *taps, own["final_norm.weight"] = examples.scales
        own |= {f"tap_norms.{index}.weight": scales for index, scales in enumerate(taps)}
        own["token_norm.weight"] = torch.ones_like(examples.scales[-1])
        stored = {name: (x.half() if x.ndim > 1 else x).numpy() for name, x in own.items()}
        return {name: np.ascontiguousarray(x) for name, x in stored.items()} | {
            TOKENS: examples.tokens
        }
