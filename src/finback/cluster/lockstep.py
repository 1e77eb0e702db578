"""Synchronises the forward passes of ranks under data-parallel attention.

The ranks share their experts, but each has its own engine and requests. A round runs the passes
that are ready, and every other rank runs its experts for them. A round first waits briefly for the
ranks of the last round, which are likely to have another pass.
"""

import math
import threading
import time

from finback.cluster.group import Calls, Group, RemoteRunner
from finback.cluster.host import RunnerInfo
from finback.runners.base import Batch, SamplerOutput
from finback.runners.extent import Extent

_GRACE_SECONDS = 0.02  # for an engine to get from one pass's tokens to its next batch


class Lockstep:
    def __init__(self, group: Group) -> None:
        self.group, self._changed = group, threading.Condition()
        self._ready: dict[int, tuple[str, Batch]] = {}
        self._sent: dict[int, Calls] = {}
        # For each rank, until when the next round waits for it.
        self._expected: dict[int, float] = {}

    def submit(self, rank: int, name: str, batch: Batch) -> Calls:
        with self._changed:
            self._ready[rank] = name, batch
            self._expected.pop(rank, None)
            while rank not in self._sent:
                wait = max(self._expected.values(), default=0) - time.monotonic()
                if wait > 0 and not self.group.failure:
                    self._changed.wait(min(wait, 1))
                else:
                    self._round()
            return self._sent.pop(rank)

    def collected(self, rank: int) -> None:
        with self._changed:
            self._expected[rank] = time.monotonic() + _GRACE_SECONDS
            self._changed.notify_all()

    def _round(self) -> None:
        # Drafting goes first, so that ranks meet again at the model's pass.
        name = min((name for name, _ in self._ready.values()), key=lambda name: name == "model")
        taking = [rank for rank, (own, _) in self._ready.items() if own == name]
        idle = [rank for rank in self.group.ranks if rank not in taking]
        peers = Extent.around(self._ready[rank][1] for rank in taking)
        assists = self.group.call(idle, "assist", name, peers)
        for rank in taking:
            own = self.group.call([rank], "submit", *self._ready.pop(rank), peers)
            self._sent[rank] = own | assists
            self._expected[rank] = math.inf
        self._changed.notify_all()


class SteppingRunner(RemoteRunner):
    def __init__(self, lockstep: Lockstep, rank: int, name: str, info: RunnerInfo) -> None:
        super().__init__(lockstep.group, [rank], name, info._replace(overlaps=False))
        self._lockstep, self._rank = lockstep, rank

    def submit(self, batch: Batch) -> None:
        self._submitted = self._lockstep.submit(self._rank, self._name, batch)

    def collect(self, handle: Calls) -> list[SamplerOutput]:
        try:
            return super().collect(handle)
        finally:
            self._lockstep.collected(self._rank)
