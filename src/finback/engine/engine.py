"""The one loop: choose work, run it, record it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from finback.engine.batching import assemble, plan_rows
from finback.engine.beams import BeamSearch
from finback.engine.drafting.speculator import Speculator
from finback.engine.request import FinishReason, Request, Update
from finback.engine.scheduler import Scheduler, Work
from finback.engine.status import Status
from finback.errors import ClosedError, FinbackError, InputError
from finback.runners.base import NOTHING_ALLOWED, Draw, Drawn, Logprobs, Mask, Runner


@dataclass
class _Flight:
    """A pass that has been submitted, and not yet collected."""

    handle: Any
    draws: list[tuple[Request, Draw]]
    work: Work
    void: Collection[Request] = ()  # whose rows went on from a token that was then replaced


class Engine:
    """Runs requests on a thread of its own. Its methods may be called from any thread."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, speculator: Speculator | None = None
    ) -> None:
        self.runner, self.scheduler, self.speculator = runner, scheduler, speculator
        # Offered each request that was still waiting when the engine stopped: whether it is taken.
        self.hand_over: Callable[[Request], bool] = lambda _: False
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

    @property
    def load(self) -> int:
        """The requests that it has yet to finish."""
        return len(self._arrivals) + len(self.scheduler.waiting) + len(self.scheduler.running)

    def statuses(self) -> list[Status]:
        scheduler = self.scheduler
        status = Status(
            max_requests=scheduler.max_requests,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            parked=len(scheduler.parked),
            cache_usage=scheduler.pages.held / scheduler.pages.page_count,
            preemptions=scheduler.preemptions,
            drafts=self.speculator.tally if self.speculator else None,
        )
        return [status]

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
        self.stop(ClosedError())
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stop(self, reason: FinbackError) -> None:
        """Fails all its requests with this, and takes no more."""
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
        except FinbackError as error:
            self.stop(error)
        except Exception as error:
            failure = FinbackError(f"The engine has stopped: {error!r}. Please report this.")
            failure.__cause__ = error
            self.stop(failure)
        scheduler = self.scheduler
        for request in (*scheduler.running, *scheduler.waiting, *scheduler.parked, *self._arrivals):
            if request.started is not None or not self.hand_over(request):
                request.finished = True
                request.listener(Update(time.perf_counter(), None, "abort", self._failure))
        scheduler.running, scheduler.waiting, scheduler.parked = [], deque(), set()
        self._flight = None
        if self.speculator:
            self.speculator.drafter.close()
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
        if self.speculator and work.counts:
            self.speculator.add_drafts(work, self.scheduler)
        spans, draws = plan_rows(work)
        if spans:
            batch = assemble(spans, [draw for _, draw in draws], work.copies)
            flight = _Flight(self.runner.submit(batch), draws, work)
        earlier, self._flight = self._flight, None
        void = self._land(earlier) if earlier else ()
        for request, count in work.counts.items():
            if not (request.finished or request in void):
                self.scheduler.pages.advance(request, count)
        if flight:
            flight.void = void
        overlaps = self.runner.overlaps and not self.speculator
        if flight and overlaps and all(request.can_run_ahead for request, _ in draws):
            self._flight = flight
            for index, (request, _) in enumerate(draws):
                goes_on = request.generated + 1 < request.max_tokens
                if goes_on and not (request.finished or request in void):
                    request.tokens.append(~index)
        elif flight:
            self._land(flight)
        if self.speculator:
            self.speculator.review(work, spans)

    def _land(self, flight: _Flight) -> set[Request]:
        """Returns the requests whose guides replaced a token."""
        masks, steered = self._masks(flight), set()
        results = self.runner.collect(flight.handle, masks)
        for request, own in groupby(range(len(results)), key=lambda index: flight.draws[index][0]):
            if request in flight.void:
                continue
            if request.tokens[-1] < 0:  # it stood in for this draw
                request.tokens.pop()
            rows = [(results[index], index in masks) for index in own]
            try:
                if self._accept(request, rows, flight.work.drafts.get(request, [])):
                    steered.add(request)
            except Exception as error:  # one request's fault must not reach the others
                self._report(request, None, "abort", error)
        return steered

    def _masks(self, flight: _Flight) -> dict[int, Mask]:
        masks: dict[int, Mask] = {}
        for index, (request, draw) in enumerate(flight.draws):
            guide, is_next = request.guide, draw.position == len(request.tokens)
            if guide and is_next and not request.finished and guide.constrains:
                try:
                    masks.update(enumerate(guide.masks(flight.work.drafts.get(request, [])), index))
                except Exception as error:
                    self._report(request, None, "abort", error)
        return masks

    def _accept(self, request: Request, rows: list[tuple[Drawn, bool]], drafts: list[int]) -> bool:
        """Records a request's draws, each with whether it was masked, up to the first that rests
        on a wrong draft. What that left in the cache is simply written over. Returns whether the
        guide replaced a token, which also ends the run."""
        request.drafted += len(drafts)
        guide = request.guide
        for depth, (drawn, masked) in enumerate(rows, len(drafts) + 1 - len(rows)):
            if request.finished:
                break
            if depth > 0:
                constrains = guide is not None and guide.constrains
                if request.tokens[-1] != drafts[depth - 1] or constrains != masked:
                    break
                request.accepted += 1
                self.scheduler.pages.advance(request, 1)
            if drawn.fault == NOTHING_ALLOWED:
                raise InputError(drawn.fault)
            if drawn.fault:
                raise FinbackError(drawn.fault)
            token = guide.steer(drawn.token) if guide and not request.unscored else None
            if token is not None:
                certain = Logprobs(token, 0.0, {token: 0.0}) if drawn.logprobs else None
                self._record(request, Drawn(token, certain))
                return True
            self._record(request, drawn)
        return False

    def _record(self, request: Request, drawn: Drawn) -> None:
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
