"""The one loop: choose work, run it, record it."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from finback.engine.batching import make_batch
from finback.engine.beams import BeamSearch
from finback.engine.request import FinishReason, Request, Update
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError
from finback.runners.base import Draw, Drawn, Mask, Runner


@dataclass
class _Flight:
    """A pass that has been submitted, and not yet collected."""

    handle: Any
    draws: list[tuple[Request, Draw]]


class Engine:
    """Runs requests on a thread of its own. Its methods may be called from any thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._changed = threading.Condition()
        self._arrivals: list[Request] = []
        self._orders: list[Callable[[], None]] = []
        self._flight: _Flight | None = None
        self._searches: dict[Request, BeamSearch] = {}
        self._failure: FinbackError | None = None
        self._thread = threading.Thread(target=self._run, name="finback-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> FinbackError | None:
        """Why the engine has stopped, if it has."""
        return self._failure

    def submit(self, requests: Iterable[Request]) -> None:
        """Requests that are submitted together start in the same step, as far as they fit."""
        with self._changed:
            if self._failure:
                raise self._failure
            for request in requests:
                request.arrival = time.perf_counter()
                self._arrivals.append(request)
            self._changed.notify()

    def cancel(self, request: Request) -> None:
        self._order(self._abort, request)

    def park(self, request: Request) -> None:
        """Stops work on a request until `resume`. Its text will be the same."""
        if not request.beams:  # a search says nothing until it is over
            self._order(self.scheduler.park, request)

    def resume(self, request: Request) -> None:
        self._order(self.scheduler.resume, request)

    def close(self) -> None:
        self._stop(FinbackError("The model has been closed. Open it again."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: FinbackError) -> None:
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify()

    def _order(self, action: Callable[[Request], None], request: Request) -> None:
        with self._changed:
            if request.arrival is not None and not request.finished:
                self._orders.append(partial(action, request))
                self._changed.notify()

    def _run(self) -> None:
        try:
            while self._receive():
                self._step()
        except Exception as error:
            failure = FinbackError(f"The engine has stopped: {error!r}. Please report this.")
            failure.__cause__ = error
            self._stop(failure)
        scheduler = self.scheduler
        for request in (*scheduler.running, *scheduler.waiting, *scheduler.parked, *self._arrivals):
            request.finished = True
            request.listener(Update(time.perf_counter(), None, "abort", self._failure))
        self._flight = None
        self.runner.close()

    def _receive(self) -> bool:
        with self._changed:
            if not (self.scheduler.busy or self._flight):
                self._changed.wait_for(lambda: self._arrivals or self._orders or self._failure)
            arrivals, self._arrivals = self._arrivals, []
            orders, self._orders = self._orders, []
        for request in arrivals:
            if request.beams:
                finish = partial(self._end_search, request)
                self._searches[request] = BeamSearch(
                    request, request.beams, self.scheduler.add, finish
                )
                self._searches[request].begin()
            else:
                self.scheduler.add(request)
        for order in orders:
            order()
        return self._failure is None

    def _abort(self, request: Request) -> None:
        if request in self._searches:
            self._end_search(request, Update(time.perf_counter(), None, "abort"))
        self._report(request, None, "abort")

    def _end_search(self, request: Request, last: Update) -> None:
        request.finished = True
        for step in self._searches.pop(request).steps:
            self._report(step, None, "abort")
        request.listener(last)

    def _step(self) -> None:
        """Where the runner overlaps, a pass is collected only once the next is under way."""
        work, flight = self.scheduler.schedule(), None
        if work.counts:
            batch, owners = make_batch(work)
            flight = _Flight(self.runner.submit(batch), list(zip(owners, batch.draws, strict=True)))
        earlier, self._flight = self._flight, None
        if earlier:
            self._land(earlier)
        for request, count in work.counts.items():
            if not request.finished:
                self.scheduler.pages.advance(request, count)
        if flight and self.runner.overlaps and all(r.can_run_ahead for r, _ in flight.draws):
            self._flight = flight
            for index, (request, _) in enumerate(flight.draws):
                if request.generated + 1 < request.max_tokens and not request.finished:
                    request.tokens.append(~index)
        elif flight:
            self._land(flight)

    def _land(self, flight: _Flight) -> None:
        masks = {
            index: mask
            for index, (request, draw) in enumerate(flight.draws)
            if draw.given is None and (mask := self._mask(request)) is not None
        }
        results = self.runner.collect(flight.handle, masks)
        for (request, _), drawn in zip(flight.draws, results, strict=True):
            if request.tokens[-1] < 0:  # it stood in for this draw
                request.tokens.pop()
            try:
                if not request.finished:
                    self._record(request, drawn)
            except Exception as error:  # one request's fault must not reach the others
                self._report(request, None, "abort", error)

    def _mask(self, request: Request) -> Mask | None:
        try:
            return request.guide.mask() if request.guide else None
        except Exception as error:
            self._report(request, None, "abort", error)
            return None

    def _record(self, request: Request, drawn: Drawn) -> None:
        if drawn.fault:
            raise FinbackError(drawn.fault)
        if request.unscored or not request.max_tokens:
            reason: FinishReason | None = None if request.unscored else "length"
            request.unscored = max(0, request.unscored - 1)
            self._report(request, drawn, reason, of_prompt=True)
            return
        request.tokens.append(drawn.token)
        guide = request.guide
        if drawn.token in request.stop_tokens or (guide and guide.advance(drawn.token)):
            self._report(request, drawn, "stop")
        else:
            full = request.generated == request.max_tokens
            self._report(request, drawn, "length" if full else None)

    def _report(
        self,
        request: Request,
        drawn: Drawn | None,
        reason: FinishReason | None,
        error: Exception | None = None,
        *,
        of_prompt: bool = False,
    ) -> None:
        if request.finished:
            return
        if reason:
            request.finished = True
            self.scheduler.remove(request)
        request.listener(Update(time.perf_counter(), drawn, reason, error, (), of_prompt))
