"""The one loop: choose work, run it, record it."""

import threading
import time
from collections.abc import Iterable
from functools import partial

from finback.engine.batching import make_batch
from finback.engine.beams import BeamSearch
from finback.engine.request import FinishReason, Request, Update
from finback.engine.scheduler import Scheduler
from finback.errors import FinbackError
from finback.runners.base import Drawn, Mask, Runner


class Engine:
    """Runs requests on a thread of its own. Its methods may be called from any thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._changed = threading.Condition()
        self._arrivals: list[Request] = []
        self._cancelled: list[Request] = []
        self._searches: dict[Request, BeamSearch] = {}
        self._failure: FinbackError | None = None  # why the engine has stopped
        self._thread = threading.Thread(target=self._run, name="finback-engine", daemon=True)
        self._thread.start()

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
        with self._changed:
            if request.arrival is not None and not request.finished:
                self._cancelled.append(request)

    def close(self) -> None:
        self._stop(FinbackError("The model has been closed. Open it again."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: FinbackError) -> None:
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._receive():
                if self.scheduler.busy:
                    self._step()
        except Exception as error:
            failure = FinbackError(f"The engine has stopped: {error!r}. Please report this.")
            failure.__cause__ = error
            self._stop(failure)
        for request in (*self.scheduler.running, *self.scheduler.waiting, *self._arrivals):
            request.finished = True
            request.listener(Update(time.perf_counter(), None, "abort", self._failure))
        self.runner.close()

    def _receive(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._arrivals or self.scheduler.busy or self._failure)
            arrivals, self._arrivals = self._arrivals, []
            cancelled, self._cancelled = self._cancelled, []
        for request in arrivals:
            if request.beams:
                finish = partial(self._end_search, request)
                self._searches[request] = BeamSearch(
                    request, request.beams, self.scheduler.add, finish
                )
                self._searches[request].begin()
            else:
                self.scheduler.add(request)
        for request in cancelled:
            if request in self._searches:
                self._end_search(request, Update(time.perf_counter(), None, "abort"))
            self._report(request, None, "abort")
        return self._failure is None

    def _end_search(self, request: Request, last: Update) -> None:
        request.finished = True
        for step in self._searches.pop(request).steps:
            self._report(step, None, "abort")
        request.listener(last)

    def _step(self) -> None:
        work = self.scheduler.schedule()
        batch, owners = make_batch(work)
        handle = self.runner.submit(batch)
        for request, count in work.counts.items():
            self.scheduler.pages.advance(request, count)
        masks = {
            i: mask for i, owner in enumerate(owners) if (mask := self._mask(owner)) is not None
        }
        for request, drawn in zip(owners, self.runner.collect(handle, masks), strict=True):
            try:
                self._report(request, drawn, self._record(request, drawn))
            except Exception as error:  # one request's fault must not reach the others
                self._report(request, None, "abort", error)

    def _mask(self, request: Request) -> Mask | None:
        try:
            return request.guide.mask() if request.guide else None
        except Exception as error:
            self._report(request, None, "abort", error)
            return None

    def _record(self, request: Request, drawn: Drawn) -> FinishReason | None:
        if drawn.fault:
            raise FinbackError(drawn.fault)
        if request.score_prompt:
            request.scored += 1
            return "length" if request.scored == request.prompt_length else None
        request.tokens.append(drawn.token)
        if drawn.token in request.stop_tokens:
            return "stop"
        if request.guide and request.guide.advance(drawn.token):
            return "stop"
        return "length" if request.generated == request.max_tokens else None

    def _report(
        self,
        request: Request,
        drawn: Drawn | None,
        reason: FinishReason | None,
        error: Exception | None = None,
    ) -> None:
        if request.finished:
            return
        if reason:
            request.finished = True
            self.scheduler.remove(request)
        request.listener(Update(time.perf_counter(), drawn, reason, error))
