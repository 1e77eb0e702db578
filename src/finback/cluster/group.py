"""Manages the processes (ranks) that together run one replica of a model.

If any rank fails, all are killed, since the others would wait for ever.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from finback.cluster.host import Launcher, RankInfo, RunnerInfo, message
from finback.engine.engine import Assemble
from finback.errors import FinbackError
from finback.runners.base import Batch, Runners, SamplerInput, SamplerOutput

_POLL_SECONDS = 0.2

Calls = dict[Future[Any], int]  # pending calls, each with its rank


class Group:
    def __init__(self, launcher: Launcher, replica: int, ranks: int, step_seconds: float) -> None:
        self.ranks, self.step_seconds = range(ranks), step_seconds
        self.failure: FinbackError | None = None
        self._launcher, self._replica, self._lock = launcher, replica, threading.Lock()
        self._workers, self._places = zip(*launcher.launch(replica, ranks), strict=True)

    def open(
        self, load: Callable[[RankInfo], tuple[Runners, Assemble]]
    ) -> list[tuple[dict[str, RunnerInfo], Assemble]]:
        calls: Calls = {}
        for place in self._places:
            calls |= self.call([place.rank], "open", load, place)
        return self.results(calls, seconds=None)

    def call(self, ranks: Sequence[int], method: str, *arguments: Any) -> Calls:
        if self.failure:
            raise self.failure
        call = message(method, *arguments)
        return {self._workers[rank].call(call): rank for rank in ranks}

    def results(self, calls: Calls, seconds: float | None) -> list[Any]:
        began = time.monotonic()
        while not self.failure:
            done, late = wait(calls, _POLL_SECONDS, FIRST_EXCEPTION)
            failed = next((call for call in done if call.exception()), None)
            if not (late or failed):
                return [call.result() for call in calls]
            if failed:  # the cause may be that another rank has died
                time.sleep(_POLL_SECONDS)
            if self.check():
                break
            if failed and isinstance(error := failed.exception(), FinbackError):
                self.stop(self._about(calls[failed], f"failed: {error}") if seconds else error)
            elif seconds and time.monotonic() - began > seconds:
                rank = min(calls[call] for call in late)
                self.stop(
                    self._about(rank, f"took over {seconds:g} s for a step (--rank-timeout).")
                )
        assert self.failure
        raise self.failure

    def check(self) -> FinbackError | None:
        """Checks the ranks' processes, and returns why the group has failed, if it has."""
        for rank, worker in enumerate(self._workers):
            if not self.failure and (fault := worker.fault()):
                self.stop(self._about(rank, f"{fault}."))
        return self.failure

    def stop(self, reason: FinbackError) -> None:
        with self._lock:
            if self.failure is None:
                self.failure = reason
                for worker in self._workers:
                    worker.kill()
                self._launcher.release(self._replica)

    def _about(self, rank: int, what: str) -> FinbackError:
        return FinbackError(f"Rank {rank} of replica {self._replica} {what}")


class RemoteRunner:
    """A runner that forwards each call to several ranks, which all compute every batch.

    `name` selects one of the runners that each rank holds.
    """

    def __init__(self, group: Group, ranks: Sequence[int], name: str, info: RunnerInfo) -> None:
        self.page_size, self.page_count, self.max_rows, self.overlaps = info
        self._group, self._ranks, self._name = group, ranks, name
        self._submitted: Calls = {}

    def submit(self, batch: Batch) -> None:
        self._submitted = self._group.call(self._ranks, "submit", self._name, batch)

    def sample(self, inputs: Sequence[SamplerInput]) -> Calls:
        return self._submitted | self._group.call(self._ranks, "sample", self._name, inputs)

    def collect(self, handle: Calls) -> list[SamplerOutput]:
        group = self._group
        first = group.call(self._ranks[:1], "collect", self._name, True)
        others = group.call(self._ranks[1:], "collect", self._name, False)
        sampled: list[SamplerOutput] = group.results(first | others | handle, group.step_seconds)[0]
        return sampled

    def close(self) -> None:
        """Does nothing, since the ranks are stopped with their group."""
