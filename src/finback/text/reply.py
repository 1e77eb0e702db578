"""A reply, whole and in pieces."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from finback.engine.request import FinishReason, Request, Update
from finback.runners.base import Drawn, Logprobs
from finback.text.reader import Reader


@dataclass(frozen=True)
class Delta:
    """A piece of a streamed reply. It holds reasoning or text, never both."""

    reasoning: str = ""
    text: str = ""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    completion_tokens: int
    reasoning_tokens: int  # of the completion
    total_tokens: int


@dataclass(frozen=True)
class Timings:
    time_to_first_token: float | None  # seconds
    tokens_per_second: float | None  # from the first token to the last
    total_time: float
    # How many tokens are drafted follows the measured cost of a step, so these vary as times do.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str
    finish_reason: FinishReason
    token_ids: list[int] = field(repr=False)
    usage: Usage
    timings: Timings
    logprobs: list[Logprobs] | None = field(repr=False)
    alternatives: "list[Reply] | None" = None  # the other beams that were asked for, best first
    # For each token but the first, which nothing predicts.
    prompt_logprobs: list[Logprobs] | None = field(default=None, repr=False)


class Transcript:
    """Turns a request's updates into deltas, and in the end into the reply that they add up to."""

    def __init__(
        self, request: Request, new_reader: Callable[[], Reader], *, hide_reasoning: bool
    ) -> None:
        self.request, self.reader, self._new_reader = request, new_reader(), new_reader
        self.reply: Reply | None = None
        self.hides_reasoning = hide_reasoning
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] | None = [] if request.scores_prompt else None
        self._deltas: list[Delta] = []
        self._first = self._last = 0.0  # when those tokens came

    def read(self, update: Update) -> list[Delta]:
        if update.error:
            raise update.error
        if update.hypotheses:
            return self._read_beams(update)
        pieces = []
        if (drawn := update.drawn) and update.of_prompt:
            scores = self.prompt_logprobs
            if (
                drawn.logprobs
                and scores is not None
                and len(scores) + 1 < self.request.prompt_length
            ):
                scores.append(drawn.logprobs)
        elif drawn:
            self._first, self._last = self._first if self.token_ids else update.time, update.time
            self.token_ids.append(drawn.token)
            self.logprobs += [drawn.logprobs] if drawn.logprobs else []
            if drawn.token not in self.request.stop_tokens:
                pieces.append(self.reader.feed(drawn.token))
        if update.finish_reason:
            pieces.append(self.reader.flush())

        deltas = [Delta(reasoning=r) for r, _ in pieces if r and not self.hides_reasoning]
        deltas += [Delta(text=text) for _, text in pieces if text]
        self._deltas += deltas
        if update.finish_reason:
            self.reply = self._finish(
                "stop" if self.reader.stopped else update.finish_reason, update
            )
        return deltas

    def _read_beams(self, update: Update) -> list[Delta]:
        best, *rest = update.hypotheses
        others = [
            Transcript(self.request, self._new_reader, hide_reasoning=self.hides_reasoning)
            for _ in rest
        ]
        for transcript, beam in zip([self, *others], [best, *rest], strict=True):
            for token in beam.tokens:
                transcript.read(Update(update.time, Drawn(token)))
            transcript.read(Update(update.time, None, beam.finish_reason))
        if self.reply and others:
            self.reply = replace(self.reply, alternatives=[t.reply for t in others if t.reply])
        return list(self._deltas)

    def _finish(self, reason: FinishReason, last: Update) -> Reply:
        prompt, count = self.request.prompt_length, len(self.token_ids)
        started, decoding = self.request.arrival or last.time, self._last - self._first
        return Reply(
            reasoning="".join(delta.reasoning for delta in self._deltas),
            text="".join(delta.text for delta in self._deltas),
            finish_reason=reason,
            token_ids=self.token_ids,
            usage=Usage(
                prompt_tokens=prompt,
                cached_tokens=self.request.cached_tokens or 0,
                completion_tokens=count,
                reasoning_tokens=self.reader.reasoning_tokens,
                total_tokens=prompt + count,
            ),
            timings=Timings(
                time_to_first_token=self._first - started if count else None,
                tokens_per_second=(count - 1) / decoding if decoding > 0 else None,
                total_time=last.time - started,
                drafted_tokens=self.request.drafted,
                accepted_tokens=self.request.accepted,
            ),
            logprobs=None if self.request.sampling.logprobs is None else self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )
