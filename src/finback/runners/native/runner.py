"""The native runner."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from finback import _core, machine
from finback.models.graph import Graph, Linear
from finback.runners.base import NO_INTS, Batch, Drawn, Logprobs, Mask, Sampling
from finback.runners.native.lowering import Program
from finback.runners.native.packed import PackedCopy

_ROWS_PER_RELEASE = 32
_FAULTS = {
    _core.NOT_FINITE: "The model computed logits that are not finite. Try -p fp32; "
    "if that fails too, its weights are damaged.",
    _core.NOTHING_ALLOWED: "The request's constraints allow no token here. Loosen them.",
}


class NativeRunner:
    page_size = _core.PANEL

    def __init__(
        self,
        graph: Graph,
        weights: PackedCopy,
        *,
        vocabulary: int,
        threads: int,
        max_rows: int,
        page_count: int,
    ) -> None:
        self.max_rows, self.page_count = max_rows, page_count
        self._weights, self._rows_since_release = weights, 0
        isa = machine.instruction_set()
        self.pool = _core.Pool(threads)
        head = next(node for node in graph.of_kind(Linear) if node.out == graph.outputs["logits"])
        self._program = program = Program(
            graph,
            weights.arrays,
            _core.Plan(self.pool, isa, max_rows),
            max_rows=max_rows,
            page_count=page_count,
            kept=[head.out, *head.inputs],
        )
        logits, hidden = program.buffers[head.out], program.buffers[head.inputs[0]]
        self._logits = logits.rows
        finer = (program.table(head.finer), hidden.activation) if head.finer else None
        self._sampler = _core.Sampler(self.pool, isa, logits.activation, vocabulary, finer)

    def submit(self, batch: Batch) -> Batch:
        """Runs the pass at once: it takes every core, so there is nothing to overlap it with."""
        for source, target in batch.copies:
            for cache in self._program.caches:
                cache[target] = cache[source]
        self._rows_since_release += len(batch.tokens)
        if self._rows_since_release > _ROWS_PER_RELEASE:
            self._weights.release_tables()
            self._rows_since_release = 0
        wanted = np.array([draw.row for draw in batch.draws], np.int32)
        self._program.plan.run(
            batch.tokens, batch.positions, batch.row_starts, batch.pages, batch.page_starts, wanted
        )
        return batch

    def collect(self, handle: Batch, masks: Mapping[int, Mask]) -> list[Drawn]:
        rows = [
            (_settings(d.sampling), d.position, d.history, d.prompt_length, masks.get(i, NO_INTS))
            for i, d in enumerate(handle.draws)
        ]
        results = []
        for i, (token, logprob, top) in enumerate(self._sampler.sample(rows)):
            draw, drawn = handle.draws[i], Drawn(token, fault=_FAULTS.get(token))
            if draw.sampling.logprobs is not None:
                drawn.logprobs = Logprobs(token, logprob, dict(top))
            if draw.keep_logits:
                drawn.logits = self._logits[i].copy()
            results.append(drawn)
        return results

    def close(self) -> None:
        del self._sampler, self._logits, self._program, self._weights, self.pool


@lru_cache(maxsize=1024)
def _settings(sampling: Sampling) -> _core.Settings:
    return _core.Settings(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        bias=sampling.logit_bias,
        seed=sampling.seed,
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
    )
