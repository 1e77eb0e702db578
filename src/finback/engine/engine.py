"""The one loop: schedule, run, record."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from finback.engine.beams import BeamSearch
from finback.engine.overlap import Overlap
from finback.engine.prompt_cache import PromptCache
from finback.engine.recorder import Recorder
from finback.engine.request import Request, Update
from finback.engine.scheduler import Scheduler
from finback.engine.speculation.speculator import Speculator
from finback.engine.status import Status
from finback.engine.step import Step
from finback.errors import ClosedError, FinbackError
from finback.runners.base import (
    Runner,
    Runners,
)


class Engine:
    """Runs requests on a thread of its own. Its methods may be called from any thread."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        self.runner, self.scheduler, self.speculator = runner, scheduler, speculator
        # When the engine stops, a waiting request fails unless this gives it to another engine.
        self.hand_over: Callable[[Request], bool] = lambda _: False
        self._prompt_cache = prompt_cache
        self._changed = threading.Condition()
        self._arrivals: list[Request] = []
        self._commands: list[Callable[[], None]] = []
        self._recorder = Recorder(scheduler)
        self._overlap = Overlap(runner, scheduler, self._recorder)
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
            cache_usage=scheduler.pages.usage,
            preemptions=scheduler.preemptions,
            drafts=self.speculator.counts if self.speculator else None,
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
        self._command(self._abort, request)

    def park(self, request: Request) -> None:
        """Stops work on a request until `resume`. Its text will be the same."""
        if not request.beams:  # a search says nothing until it is over
            self._command(self.scheduler.park, request)

    def resume(self, request: Request) -> None:
        self._command(self.scheduler.resume, request)

    def close(self) -> None:
        self.stop(ClosedError())
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stop(self, reason: FinbackError) -> None:
        """Fails all its requests with this, and takes no more."""
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify()

    def _command(self, action: Callable[[Request], None], request: Request) -> None:
        with self._changed:
            if request.arrival is not None and not request.finished:
                self._commands.append(partial(action, request))
                self._changed.notify()

    def _run(self) -> None:
        try:
            while self._receive():
                if self.runner.overlaps and not self.speculator:
                    self._overlap.step()
                else:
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
        self._overlap.pending = None
        if self.speculator:
            self.speculator.drafter.close()
        if self._prompt_cache:
            self._prompt_cache.close()
        self.runner.close()

    def _receive(self) -> bool:
        with self._changed:
            if not (self.scheduler.busy or self._overlap.pending):
                self._changed.wait_for(lambda: self._arrivals or self._commands or self._failure)
            arrivals, self._arrivals = self._arrivals, []
            commands, self._commands = self._commands, []
        for request in arrivals:
            if request.beams:
                finish = partial(self._end_search, request)
                self._searches[request] = BeamSearch(
                    request, request.beams, self.scheduler.add, finish
                )
                self._searches[request].begin()
            else:
                self.scheduler.add(request)
        for command in commands:
            command()
        return self._failure is None

    def _abort(self, request: Request) -> None:
        if request in self._searches:
            self._end_search(request, Update(time.perf_counter(), None, "abort"))
        self._recorder.abort(request)

    def _end_search(self, request: Request, last: Update) -> None:
        request.finished = True
        for step in self._searches.pop(request).steps:
            self._recorder.abort(step)
        request.listener(last)

    def _step(self) -> None:
        schedule = self.scheduler.schedule()
        if self._prompt_cache:
            self._prompt_cache.restore(schedule)
        if self.speculator:
            self.speculator.add_drafts(schedule, self.scheduler)
        step = Step(schedule)
        if step.batch:
            handle = self.runner.submit(step.batch)
            self._recorder.advance(step)
            if self._prompt_cache:
                self._prompt_cache.save(schedule)
            self._recorder.record(step, self.runner.collect(handle, self._recorder.masks(step)))
        if self.speculator:
            self.speculator.review(step)


# What makes an engine of some runners, which may be stand-ins for those of another process.
Assemble = Callable[[Runners], Engine]
