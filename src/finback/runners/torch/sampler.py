"""Drawing tokens on the device, by the rules and the noise of the C++ sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.runners import base
from finback.runners.base import Draw, Drawn, Logprobs, Mask
from finback.runners.torch import noise, plain
from finback.runners.torch.device import Device
from finback.runners.torch.scores import adjusted, within_top_k

_FAULTS = {plain.NOT_FINITE: base.NOT_FINITE, plain.NOTHING_ALLOWED: base.NOTHING_ALLOWED}
_COLDEST = 1e-5  # a temperature below this is 0
_ROWS_AT_ONCE = 128  # bounds the copies of the logits that penalties and logprobs make


@dataclass
class _Part:
    """What some draws came to, on its way to the host."""

    draws: Sequence[Draw]
    tokens: Tensor
    logprobs: Sequence[Tensor]  # the token's, the likeliest ones', and which those are
    logits: Tensor | None

    def read(self) -> list[Drawn]:
        results = [Drawn(token, fault=_FAULTS.get(token)) for token in self.tokens.tolist()]
        own, values, best = [each.tolist() for each in self.logprobs] or ([], [], [])
        for row, (draw, drawn) in enumerate(zip(self.draws, results, strict=True)):
            if (count := draw.sampling.logprobs) is not None:
                top = sorted(zip(best[row], values[row], strict=True), key=lambda e: (-e[1], e[0]))
                drawn.logprobs = Logprobs(drawn.token, own[row][0], dict(top[:count]))
            if draw.keep_logits and self.logits is not None:
                drawn.logits = self.logits[row].numpy().copy()
        return results


class Sampler:
    """Leaves each pass's tokens in `drawn`, where the next pass finds them."""

    def __init__(self, device: Device, vocabulary: int, drawn: Tensor) -> None:
        self._device, self._forms = device, device.forms
        self._vocabulary, self._drawn = vocabulary, drawn

    def start(
        self, logits: Tensor, draws: Sequence[Draw], masks: Mapping[int, Mask]
    ) -> Callable[[], list[Drawn]]:
        """Queues draw i from row i of the logits. Returns a function that waits for them all."""
        parts = []
        for start in range(0, len(draws), _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, len(draws)))
            own = {i - start: mask for i, mask in masks.items() if start <= i < rows.stop}
            parts.append(self._draw(logits[rows], draws[rows], own, self._drawn[rows]))
        wait = self._device.mark()

        def results() -> list[Drawn]:
            wait()
            return [drawn for part in parts for drawn in part.read()]

        return results

    def _draw(
        self, logits: Tensor, draws: Sequence[Draw], masks: Mapping[int, Mask], tokens: Tensor
    ) -> _Part:
        device, size = self._device, self._vocabulary
        each = [draw.sampling for draw in draws]
        settings = [(s.temperature * (s.temperature >= _COLDEST), s.top_p, s.min_p) for s in each]
        keys = [noise.key(draw.sampling.seed, draw.position) for draw in draws]
        scores = adjusted(logits, draws, masks, device)
        self._forms.draw(
            logits[:, :size],
            within_top_k(scores[:, :size], draws, device),
            device.send(np.array(settings, np.float32)),
            device.send(np.array(keys, np.int64)),
            tokens,
        )
        if any(draw.given is not None for draw in draws):
            given = device.send(np.array([-1 if d.given is None else d.given for d in draws]))
            tokens.copy_(torch.where((given >= 0) & (tokens >= 0), given, tokens))
        return _Part(
            draws,
            device.fetch(tokens),
            [device.fetch(each) for each in self._logprobs(logits, scores, draws, tokens)],
            device.fetch(logits) if any(draw.keep_logits for draw in draws) else None,
        )

    def _logprobs(
        self, logits: Tensor, scores: Tensor, draws: Sequence[Draw], tokens: Tensor
    ) -> Sequence[Tensor]:
        counts = [d.sampling.logprobs for d in draws if d.sampling.logprobs is not None]
        if not counts:
            return ()
        if any(after := [draw.sampling.logprobs_after_penalties for draw in draws]):
            logits = torch.where(self._device.send(np.array(after))[:, None], scores, logits)
        possible = logits[:, : self._vocabulary]
        mass = possible.logsumexp(1, keepdim=True)
        values, best = possible.topk(min(max(counts), self._vocabulary))
        own = logits.gather(1, tokens.clamp(min=0).long()[:, None])
        return own - mass, values - mass, best
