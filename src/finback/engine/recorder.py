"""What is done with a step's outputs: drafts are verified, tokens appended, requests ended."""

import time
from collections.abc import Collection, Sequence
from itertools import groupby

from finback.engine.drafts import ROOT, DraftTree
from finback.engine.request import FinishReason, Request, Update
from finback.engine.scheduler import Scheduler
from finback.engine.step import Step
from finback.errors import FinbackError, InputError
from finback.runners.base import NOTHING_ALLOWED, Logprobs, Mask, SamplerOutput


class Recorder:
    """A request's own fault ends only that request."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def advance(self, step: Step, skip: Collection[Request] = ()) -> None:
        """Counts the step's rows as computed, but for drafts, which must first be accepted."""
        for request, count in step.schedule.counts.items():
            if not (request.finished or request in skip):
                self._scheduler.pages.advance(request, count)

    def masks(self, step: Step) -> dict[int, Mask]:
        """What the grammars allow, by the index of the token to sample."""
        assert step.batch
        masks = step.masks
        for index, (request, row) in enumerate(zip(step.owners, step.batch.to_sample, strict=True)):
            guide, is_next = request.guide, row.position == len(request.tokens)
            if guide and is_next and not request.finished and guide.constrains:
                try:
                    own = guide.masks(step.drafts(request))
                    masks.update({index + draft - ROOT: mask for draft, mask in own.items()})
                except Exception as error:
                    self.abort(request, error)
        return masks

    def record(
        self, step: Step, outputs: Sequence[SamplerOutput], skip: Collection[Request] = ()
    ) -> set[Request]:
        """Returns the requests whose guides put another token in place of the sampled one."""
        steered = set()
        for request, indices in groupby(range(len(outputs)), key=step.owners.__getitem__):
            rows = [(outputs[index], index in step.masks) for index in indices]
            try:
                if request not in skip and self._verify(request, rows, step.drafts(request)):
                    steered.add(request)
            except Exception as error:
                self.abort(request, error)
        return steered

    def abort(self, request: Request, error: Exception | None = None) -> None:
        self._report(request, Update(time.perf_counter(), None, "abort", error))

    def _verify(
        self, request: Request, rows: list[tuple[SamplerOutput, bool]], drafts: DraftTree
    ) -> bool:
        """Takes a request's outputs, each with whether it was masked, along the drafts that the
        model agrees with. The next step writes over what the others left in the cache. Returns
        whether the guide replaced a token, which also rejects the later drafts."""
        request.drafted += len(drafts)
        first, slot = len(rows) - len(drafts), request.computed  # of the first draft
        if any(self._take(request, sampled) for sampled, _ in rows[:first]):
            return True
        draft: int | None = drafts.children(ROOT).get(request.tokens[-1])
        while draft is not None and not request.finished:
            sampled, masked = rows[first + draft]
            if masked != (request.guide is not None and request.guide.constrains):
                break
            self._scheduler.accept_draft(request, slot + draft)
            if self._take(request, sampled):
                return True
            draft = drafts.children(draft).get(request.tokens[-1])
        return False

    def _take(self, request: Request, sampled: SamplerOutput) -> bool:
        """Returns whether the guide replaced the token."""
        if request.finished:
            return False
        if sampled.fault:
            raise (InputError if sampled.fault == NOTHING_ALLOWED else FinbackError)(sampled.fault)
        if request.unscored or not request.max_tokens:
            self._score_prompt(request, sampled)
        elif request.guide and (token := request.guide.steer(sampled.token)) is not None:
            certain = Logprobs(token, 0.0, {token: 0.0}) if sampled.logprobs else None
            self._append(request, SamplerOutput(token, certain))
            return True
        else:
            self._append(request, sampled)
        return False

    def _score_prompt(self, request: Request, sampled: SamplerOutput) -> None:
        reason: FinishReason | None = None if request.unscored else "length"
        request.unscored = max(0, request.unscored - 1)
        self._report(request, Update(time.perf_counter(), sampled, reason, of_prompt=True))

    def _append(self, request: Request, sampled: SamplerOutput) -> None:
        request.tokens.append(token := sampled.token)
        reason: FinishReason | None = "length" if request.generated == request.max_tokens else None
        if token in request.stop_tokens or (request.guide and request.guide.advance(token)):
            reason = "stop"
        self._report(request, Update(time.perf_counter(), sampled, reason))

    def _report(self, request: Request, update: Update) -> None:
        if request.finished:
            return
        if update.finish_reason:
            request.finished = True
            self._scheduler.remove(request)
        request.listener(update)
