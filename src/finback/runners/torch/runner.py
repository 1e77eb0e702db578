"""The torch runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.graph.graph import Graph
from finback.runners.base import NO_INTS, Batch, Mask, SamplerInput, SamplerOutput, Sampling, States
from finback.runners.torch.device import Device
from finback.runners.torch.inputs import PAGE, Staging, check
from finback.runners.torch.loader import Loader
from finback.runners.torch.lowering import Program
from finback.runners.torch.replay import Replays, padded_sizes
from finback.runners.torch.sampler import TorchSampler

_COSTLIEST = Sampling(temperature=1, top_k=2, top_p=0.5, logit_bias=((0, 1),), logprobs=1)


@dataclass(eq=False)
class Pass:
    to_sample: Sequence[SamplerInput]
    logits: Tensor | None  # until its sampling is queued
    results: Callable[[], list[SamplerOutput]] = list


class TorchRunner:
    """Work is only queued on the device, in order; `collect` alone waits.

    It has no cache until `allocate` gives it one, so that `profile` can say how large it may be.
    """

    page_size = PAGE

    def __init__(
        self,
        graph: Graph,
        loader: Loader,
        device: Device,
        *,
        vocabulary: int,
        context: int,
        max_rows: int,
        max_sequences: int,
        eager: bool,
        drafts: int = 0,
        drafts_for: "TorchRunner | None" = None,
    ) -> None:
        """The loader must be filled before any pass. A step may have so many `drafts` for each
        sequence. An MTP layer `drafts_for` the model whose hidden states it reads."""
        self.device, self.max_rows, self.page_count, self.overlaps = device, max_rows, 0, not eager
        sequences, self._rows_each = min(max_sequences, max_rows), 1 + drafts
        self._sizes = padded_sizes(min(sequences * self._rows_each, max_rows))
        self.program = Program(graph, loader, device)
        tables, states = sequences * (context // PAGE + 1), graph.outputs.get("states")
        self._staging = Staging(
            device, max_rows, max(tables, max_rows), states.width if states else 0
        )
        self._model_states = drafts_for._staging.states if drafts_for else None
        self._sampler = TorchSampler(device, vocabulary, self._staging.sampled)
        self._last = Pass((), None)
        self.replays: Replays | None = None

    def profile(self) -> int:
        """Runs the largest pass on a small cache. Returns the bytes to leave free for passes."""
        self.program.cache.allocate(pages := -(-self.max_rows // PAGE))
        self.page_count = pages
        self._rehearse(min(2, self.max_rows))  # compiles the kernels for short prompts
        peak = self.device.peak_of(lambda: self._rehearse(self.max_rows))
        self.program.cache.allocate(0)
        self._last = Pass((), None)
        # Graphs have their logits twice, and activations that no other pass can use.
        replayed = self._sizes[-1] if self.overlaps else 0
        return peak + replayed * (4 * self.program.logits.width + peak // self.max_rows)

    def allocate(self, page_count: int) -> None:
        """Makes the cache, and then the graphs, which hold its address."""
        self.program.cache.allocate(page_count)
        self.page_count = page_count
        if self.overlaps:
            with self.device.current():
                self.replays = Replays(
                    self.program, self._staging, self.device, self._sizes, self._rows_each
                )

    def submit(self, batch: Batch) -> Pass:
        check(
            batch,
            self.program.logits.width,
            self.page_count,
            len(self._last.to_sample),
            self.max_rows,
        )
        with self.device.current():
            self._sample(self._last, {})  # this pass may read its tokens, and overwrite its logits
            self.program.cache.copy(batch.copies)
            if batch.states:
                self._gather(batch.states)
            if self.replays and self.replays.takes(batch):
                logits = self.replays.run(batch)
            else:
                logits = self.program.run(self._staging.put(batch))
        self._last = Pass(batch.to_sample, logits)
        return self._last

    def collect(self, handle: Pass, masks: Mapping[int, Mask]) -> list[SamplerOutput]:
        if masks and handle.logits is None:
            raise ValueError("a pass that another has followed can take no masks")
        with self.device.current():
            self._sample(handle, masks)
        return handle.results()

    def assist(self) -> None:
        with self.device.current():
            self.program.assist()

    def close(self) -> None:
        with self.device.current():
            self.device.mark()()  # a pass may still be running
        if self.replays:
            self.replays.close()
        self.program.cache.pools.clear()
        del self.replays, self.program, self._sampler, self._staging, self._last
        del self._model_states
        self.device.release()

    def _gather(self, states: States) -> None:
        """Both runners queue on one stream, so the pass that leaves these comes first."""
        source = self._staging.states if states.own else self._model_states
        if source is None:
            raise ValueError("only an MTP layer takes hidden states")
        rows = self.device.send(states.rows)
        torch.index_select(source, 0, rows, out=self._staging.given[: len(rows)])

    def _sample(self, step: Pass, masks: Mapping[int, Mask]) -> None:
        if step.logits is not None:
            step.results, step.logits = (
                self._sampler.start(step.logits, step.to_sample, masks),
                None,
            )

    def _rehearse(self, rows: int) -> None:
        """One prompt, with a token sampled after each of its own."""
        pages = np.arange(-(-rows // PAGE), dtype=np.int32)
        batch = Batch(
            tokens=np.zeros(rows, np.int32),
            positions=np.arange(rows, dtype=np.int32),
            row_starts=np.array([0, rows], np.int32),
            pages=pages,
            page_starts=np.array([0, len(pages)], np.int32),
            copies=(),
            to_sample=[
                SamplerInput(row, row + 1, _COSTLIEST, NO_INTS, 0, NO_INTS) for row in range(rows)
            ],
        )
        self.collect(self.submit(batch), {})
