"""Data parallelism: several replicas behind one engine's interface. One that fails is restarted
while the others serve."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

from finback.cluster.affinity import PrefixAffinity
from finback.cluster.group import Group, RemoteRunner
from finback.cluster.host import Launcher, RankInfo, RunnerInfo
from finback.cluster.lockstep import Lockstep, SteppingRunner
from finback.engine.engine import Assemble, Engine
from finback.engine.request import Request
from finback.engine.status import Status
from finback.errors import ClosedError, FinbackError
from finback.runners.base import Runners

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_LONGEST_PAUSE = 60  # seconds between two tries to start a replica


@dataclass(frozen=True)
class Topology:
    replicas: int
    ranks: int  # in each replica
    own_requests: bool  # whether each rank has its own engine (data-parallel attention)
    step_seconds: float


class Replicas:
    """Routes requests to replicas and supervises them. Its public methods are thread-safe."""

    def __init__(
        self,
        launcher: Launcher,
        shape: Topology,
        load: Callable[[RankInfo], tuple[Runners, Assemble]],
        context: int,
    ) -> None:
        self.context, self._has_started = context, False  # lowered to what all caches hold
        self._launcher, self._shape, self._load = launcher, shape, load
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._groups: dict[int, Group] = {}
        self._engines: dict[int, Engine] = {}  # by their number; some may have failed
        self._affinity = PrefixAffinity[Engine]()
        self._owners = WeakKeyDictionary[Request, Engine]()
        self._cancelled = WeakSet[Request]()
        starts: list[Future[None]] = [Future() for _ in range(shape.replicas)]
        self._supervisors = [
            threading.Thread(
                target=self._supervise, args=entry, name="finback-replica", daemon=True
            )
            for entry in enumerate(starts)
        ]
        try:
            for supervisor in self._supervisors:
                supervisor.start()
            for start in starts:
                start.result()
            self._has_started = True
        except BaseException:
            self.close()
            raise

    @property
    def failure(self) -> FinbackError | None:
        """Why no engine can take requests now, or None if one can."""
        failures = [engine.failure for _, engine in self._numbered()]
        return failures[0] if all(failures) else None

    def statuses(self) -> list[Status]:
        return [status for _, engine in self._numbered() for status in engine.statuses()]

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            loads = {e: e.load for e in self._engines.values() if not e.failure}
            if not loads:
                raise self.failure or ClosedError()
            shares: dict[Engine, list[Request]] = {}
            for request in requests:
                leader = request.leader
                if leader and leader.scores_prompt and self._owners.get(leader) in loads:
                    engine = self._owners[leader]  # it needs the leader's prompt logprobs
                else:
                    engine = self._affinity.choose(request.tokens, loads, request.salt)
                self._owners[request] = engine
                shares.setdefault(engine, []).append(request)
                loads[engine] += 1
            for engine, own in shares.items():
                try:
                    engine.submit(own)
                except FinbackError:  # it has failed this very moment
                    self.submit(own)

    def cancel(self, request: Request) -> None:
        with self._lock:
            self._cancelled.add(request)
            self._forward(Engine.cancel, request)

    def park(self, request: Request) -> None:
        self._forward(Engine.park, request)

    def resume(self, request: Request) -> None:
        self._forward(Engine.resume, request)

    def close(self) -> None:
        with self._lock:
            was_closing, groups = self._closing.is_set(), list(self._groups.values())
            self._closing.set()
        if not was_closing:
            for group in groups:
                group.stop(ClosedError())
            for supervisor in self._supervisors:
                if supervisor.is_alive() and supervisor is not threading.current_thread():
                    supervisor.join()
            self._launcher.close()

    def _numbered(self) -> list[tuple[int, Engine]]:
        with self._lock:
            return sorted(self._engines.items())

    def _forward(self, order: Callable[[Engine, Request], None], request: Request) -> None:
        if engine := self._owners.get(request):
            order(engine, request)

    def _resubmit(self, request: Request) -> bool:
        """Tries to resubmit a request that was still waiting when its engine failed."""
        with self._lock:
            if self._closing.is_set() or request in self._cancelled or request not in self._owners:
                return False
            try:
                self.submit([request])
            except FinbackError:
                return False
            return True

    def _supervise(self, replica: int, first_start: Future[None]) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            try:
                group, engines = self._start(replica)
            except Exception as error:
                if not first_start.done():
                    return first_start.set_exception(error)
                pause = min(2 * pause + 1, _LONGEST_PAUSE)
                log.log(logging.DEBUG if self._closing.is_set() else logging.ERROR, "%s", error)
                continue
            if first_start.done():
                log.info("Replica %d is back.", replica)
            else:
                first_start.set_result(None)
            failure, pause = self._watch(group, engines), 0
            if not self._closing.is_set():
                log.error("%s Starting replica %d again.", failure, replica)
        return None

    def _start(self, replica: int) -> tuple[Group, list[Engine]]:
        shape = self._shape
        group = Group(self._launcher, replica, shape.ranks, shape.step_seconds)
        with self._lock:
            self._groups[replica] = group
        if self._closing.is_set():
            group.stop(ClosedError())
        opened, lockstep, engines = group.open(self._load), Lockstep(group), []
        self._check_room(group, [info["model"] for info, _ in opened])
        for rank, (info, assemble) in enumerate(opened if shape.own_requests else opened[:1]):
            runners = {
                name: SteppingRunner(lockstep, rank, name, own)
                if shape.own_requests
                else RemoteRunner(group, group.ranks, name, own)
                for name, own in info.items()
            }
            engines.append(engine := assemble(runners))
            engine.hand_over = self._resubmit
        with self._lock:
            self._engines.update(enumerate(engines, replica * len(engines)))
        return group, engines

    def _check_room(self, group: Group, runners: list[RunnerInfo]) -> None:
        room = min(each.page_count * each.page_size for each in runners)
        if self._has_started and room < self.context:
            error = FinbackError(f"A replica has room for only {room} of {self.context} tokens.")
            group.stop(error)
            raise error
        with self._lock:
            self.context = min(self.context, room)

    def _watch(self, group: Group, engines: list[Engine]) -> FinbackError:
        """Waits until a replica fails or is closed, stops all of it, and returns the reason."""
        while not (
            failure := group.check() or next(filter(None, (e.failure for e in engines)), None)
        ):
            self._closing.wait(_WATCH_SECONDS)
        group.stop(failure)
        for engine in engines:  # stop all first, so that none is handed another's requests
            engine.stop(failure)
        for engine in engines:
            engine.close()
        return failure
