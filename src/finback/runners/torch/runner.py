"""The torch runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from finback.graph.graph import Graph
from finback.graph.ops import LatentAttention
from finback.quant.encoding import Encoding
from finback.runners.base import Batch, Mask, SamplerInput, SamplerOutput, States
from finback.runners.extent import Extent
from finback.runners.torch import rehearsal
from finback.runners.torch.device import Device
from finback.runners.torch.inputs import NOTHING, Staging, check
from finback.runners.torch.loader import Loader
from finback.runners.torch.program import Program
from finback.runners.torch.queries import PAGE
from finback.runners.torch.replay import Replays, Shapes
from finback.runners.torch.sampler import Logits, TorchSampler
from finback.runners.torch.self_check import SelfCheck


@dataclass(eq=False)
class Pass:
    to_sample: Sequence[SamplerInput]
    logits: Logits | None  # until its sampling is queued
    results: Callable[[], list[SamplerOutput]] = list


class TorchRunner:
    """Work is only queued on the device, in order; `collect` alone waits.

    It has no cache until `allocate` gives it one, so that `profile` can say how large it may be.
    """

    page_size = PAGE

    def __init__(
        self,
        graph: Graph,
        floats: Encoding,
        loader: Loader,
        device: Device,
        *,
        vocabulary: int,
        context: int,
        max_rows: int,
        max_sequences: int,
        eager: bool,
        window_pages: bool = False,
        drafts: int = 0,
        drafts_for: "TorchRunner | None" = None,
    ) -> None:
        """The loader must be filled before any pass. A step may have so many `drafts` for each
        sequence. An MTP layer `drafts_for` the model whose hidden states it reads."""
        self.device, self.max_rows, self.page_count, self.overlaps = device, max_rows, 0, not eager
        self._sequences, self._vocabulary = min(max_sequences, max_rows), vocabulary
        self._shapes = Shapes(max_rows, self._sequences, 1 + drafts)
        self.program = Program(graph, floats, loader, device, window_pages)
        states = graph.outputs.get("states")
        self._staging = Staging(
            device,
            max_rows,
            max(self._sequences * (context // PAGE + 1), max_rows, rehearsal.MOST_PAGES),
            longest=1 + drafts,
            latent=any(graph.of_kind(LatentAttention)),
            window_pages=window_pages,
            state_size=states.width if states else 0,
        )
        self._model_states = drafts_for._staging.states if drafts_for else None
        self._sampler = TorchSampler(device, vocabulary, self._staging.sampled)
        self._last = Pass((), None)
        self.replays: Replays | None = None

    def kernel_fault(self) -> str | None:
        """Runs a few small passes in both forms, and says how the kernels differ, if they do."""
        sizes = self.max_rows, self._sequences, self._staging.longest
        batches, ops = rehearsal.varied(self._vocabulary, *sizes), SelfCheck(self.device)
        self._use(ops)
        with self._scratch(1 + max(int(batch.pages.max()) for batch in batches)):
            for pool in self.program.cache.pools.values():
                pool.view(torch.uint8).zero_()  # as it is compared whole
            self._rehearse(*batches)
        self._use(self.device.ops)
        return ops.fault

    def use_plain_forms(self) -> None:
        self.device = replace(self.device, kernels=False)
        self._use(self.device.ops)

    def profile(self) -> int:
        """Runs the largest pass on a small cache. Returns the bytes to leave free for passes."""
        largest = rehearsal.largest(self._vocabulary, self.max_rows)
        with self._scratch(len(largest.pages)):
            peak = self.device.peak_of(lambda: self._rehearse(largest))
        if not self.overlaps:
            return peak
        # Graphs have their logits twice, and activations that no other pass can use.
        logits = 2 * 4 * self.program.logits.width * self._shapes.most_wanted
        return peak + logits + peak * self._shapes.most_rows // self.max_rows

    def allocate(self, page_count: int, window_page_count: int = 0) -> None:
        """Makes the cache, and then the graphs, which hold its address."""
        self.program.cache.allocate(page_count, window_page_count)
        self.page_count = self._staging.first_window_page = page_count
        if self.device.is_gpu and self.device.kernels:
            # On AMD's cards Triton compiles anew for memory past 2 GB, as this cache may be.
            rows = min(self.max_rows, min(page_count, window_page_count or page_count) * PAGE)
            self._rehearse(rehearsal.largest(self._vocabulary, rows))
        if self.overlaps:
            with self.device.current():
                self.replays = Replays(self.program, self._staging, self.device, self._shapes)

    def submit(self, batch: Batch, peers: Extent | None = None) -> Pass:
        """Ranks that have their own rows all give the extent around their batches."""
        width, extent = self.program.logits.width, peers or Extent.of(batch)
        check(batch, width, self.page_count, len(self._last.to_sample), self.max_rows)
        with self.device.current():
            self._sample(self._last, {})  # this pass may read its tokens, and overwrite its logits
            self.program.cache.copy(batch.copies)
            if batch.states:
                self._gather(batch.states)
            if self.replays and (shape := self._shapes.find(extent)):
                logits = self.replays.run(batch, shape).__getitem__
            else:
                logits = self._launch(batch, extent)
        self._last = Pass(batch.to_sample, logits)
        return self._last

    def collect(self, handle: Pass, masks: Mapping[int, Mask]) -> list[SamplerOutput]:
        if masks and handle.logits is None:
            raise ValueError("a pass that another has followed can take no masks")
        with self.device.current():
            self._sample(handle, masks)
        return handle.results()

    def assist(self, peers: Extent) -> None:
        """A pass with no rows of this rank's own, in which its experts serve the others."""
        with self.device.current():
            if self.replays and (shape := self._shapes.find(peers)):
                self.replays.run(NOTHING, shape)
            else:
                for exchange in self.program.lowering.assists:
                    exchange(peers.rows)

    def close(self) -> None:
        with self.device.current():
            self.device.mark()()  # a pass may still be running
        if self.replays:
            self.replays.close()
        self.program.cache.pools.clear()
        del self.replays, self.program, self._sampler, self._staging, self._last
        del self._model_states
        self.device.release()

    def _launch(self, batch: Batch, extent: Extent) -> Logits:
        """Kernel by kernel. The head runs as the sampler asks, so its logits are never many."""
        inputs = self._staging.put(batch, capacity=extent.rows)
        values = self.program.body(inputs)
        return lambda rows: self.program.head(inputs, values, inputs.wanted[rows])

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

    def _use(self, ops: object) -> None:
        self.program.lowering.ops = self._sampler.ops = ops

    @contextmanager
    def _scratch(self, pages: int) -> Iterator[None]:
        self.program.cache.allocate(pages, pages)
        self.page_count = pages
        yield
        self.program.cache.allocate(0, 0)

    def _rehearse(self, *batches: Batch) -> None:
        for batch in batches:
            self.collect(self.submit(batch), {})
        self._last = Pass((), None)
