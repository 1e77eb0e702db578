"""From a request's updates to its reply."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from finback.engine.request import FinishReason, Request, Update
from finback.runners.base import Drawn, Logprobs
from finback.text.calls import joined
from finback.text.guide import ReplyGuide
from finback.text.reader import Reader
from finback.text.reply import Delta, Reply, Timings, Usage


class Transcript:
    """Turns a request's updates into deltas, and in the end into the reply that they add up to."""

    def __init__(
        self,
        request: Request,
        new_reader: Callable[[], Reader],
        *,
        hide_reasoning: bool,
        parse: Callable[[str], Any] | None = None,
    ) -> None:
        self.request, self.reader, self._new_reader = request, new_reader(), new_reader
        self.reply: Reply | None = None
        self.hides_reasoning, self._parse = hide_reasoning, parse
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] | None = [] if request.scores_prompt else None
        self.deltas: list[Delta] = []
        self._first = self._last = 0.0  # when those tokens came

    @property
    def requests(self) -> list[Request]:
        """All that must be submitted for it."""
        return [self.request]

    @property
    def begun(self) -> bool:
        """Whether a stream has anything to say yet."""
        return bool(self.token_ids or self.reply)

    def answer_now(self) -> None:
        """From any thread."""
        if isinstance(self.request.guide, ReplyGuide):
            self.request.guide.thought.interrupt()

    def read(self, update: Update, index: int = 0) -> list[Delta]:
        """`index` is that of the update's request."""
        if update.error:
            raise update.error
        if update.hypotheses:
            return self._read_beams(update)
        deltas = []
        if update.drawn and update.of_prompt:
            self._score(update.drawn)
        elif update.drawn:
            deltas += self._add(update.drawn, update.time)
        if update.finish_reason:
            deltas += self.reader.flush()

        deltas = [delta for delta in deltas if not (delta.reasoning and self.hides_reasoning)]
        self.deltas += deltas
        if update.finish_reason:
            reason = "stop" if self.reader.stopped else update.finish_reason
            self.reply = self._finish(reason, update)
        return deltas

    def _score(self, drawn: Drawn) -> None:
        scores, most = self.prompt_logprobs, self.request.prompt_length - 1
        if (
            self.request.scores_prompt
            and drawn.logprobs
            and scores is not None
            and len(scores) < most
        ):
            scores.append(drawn.logprobs)

    def _add(self, drawn: Drawn, time: float) -> list[Delta]:
        if not self.token_ids:
            self._first = time
        self._last = time
        self.token_ids.append(drawn.token)
        if drawn.logprobs:
            self.logprobs.append(drawn.logprobs)
        return [] if drawn.token in self.request.stop_tokens else self.reader.feed(drawn.token)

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
        return list(self.deltas)

    def _finish(self, reason: FinishReason, last: Update) -> Reply:
        prompt, count = self.request.prompt_length, len(self.token_ids)
        started, decoding = self.request.arrival or last.time, self._last - self._first
        text = "".join(delta.text for delta in self.deltas)
        calls = joined(delta.call for delta in self.deltas if delta.call)
        guide = self.request.guide if isinstance(self.request.guide, ReplyGuide) else None
        reason, cut = "length" if guide and guide.looped else reason, guide and guide.cut
        whole = reason == "stop" and not self.reader.stopped
        thought = self.reader.reasoning_tokens and not self.reader.thinking
        return Reply(
            reasoning="".join(delta.reasoning for delta in self.deltas),
            text=text,
            finish_reason="tool_calls" if calls and whole else reason,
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
            thinking_ended=(cut or "model") if thought else None,
            tool_calls=calls,
            parsed=self._parse(text) if self._parse and whole and not calls else None,
        )
