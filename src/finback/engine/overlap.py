"""The engine's step for a GPU: the next pass is submitted before this one's tokens are read.

Meanwhile a request's tokens end in a placeholder, ~i, for output i of the pass that is under way.
The runner fills it in on the device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from finback.engine.recorder import Recorder
from finback.engine.request import Request
from finback.engine.scheduler import Scheduler
from finback.engine.step import Step
from finback.runners.base import Runner


class Overlap:
    def __init__(self, runner: Runner, scheduler: Scheduler, recorder: Recorder) -> None:
        self._runner, self._scheduler, self._recorder = runner, scheduler, recorder
        self.pending: Callable[[], set[Request]] | None = None  # records the pass under way

    def step(self) -> None:
        step = Step(self._scheduler.schedule())
        handle = self._runner.submit(step.batch) if step.batch else None
        # Where a guide replaces a token, this step has gone on from the wrong one, and is redone.
        earlier, self.pending = self.pending, None
        stale = earlier() if earlier else set()
        self._recorder.advance(step, skip=stale)
        if not step.batch:
            return
        record = partial(self._record, step, handle, stale)
        if not all(request.can_run_ahead for request in step.owners):
            record()
            return
        self.pending = record
        for index, request in enumerate(step.owners):
            goes_on = request.generated + 1 < request.max_tokens
            if goes_on and not (request.finished or request in stale):
                request.tokens.append(~index)

    def _record(self, step: Step, handle: Any, stale: set[Request]) -> set[Request]:
        outputs = self._runner.collect(handle, self._recorder.masks(step))
        for request in step.owners:
            if request.tokens[-1] < 0:
                request.tokens.pop()
        return self._recorder.record(step, outputs, skip=stale)
