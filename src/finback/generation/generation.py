"""Turns the engine's updates for a request into the events of its reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from finback.chat.messages import CallDelta
from finback.chat.prompt import Prompt
from finback.engine.request import FinishReason, Hypothesis, Request, Update, ignore
from finback.generation.calls import joined
from finback.generation.events import Delta, End, Event, Failed, Listener, Start, Token
from finback.generation.guide import ReplyGuide
from finback.generation.parser import ReplyParser
from finback.generation.reply import Reply, Timings, Usage
from finback.options.sampling import SamplingParams
from finback.runners.base import Logprobs


class Generation(ABC):
    """A reply in progress. Call `listen`, and then submit its `requests` to the engine."""

    prompt: Prompt  # after any truncation
    params: SamplingParams
    requests: Sequence[Request]
    reply: Reply | None = None  # once it has ended

    @abstractmethod
    def listen(self, listener: Listener) -> None:
        """Sets the function that gets each step's events. It must not hold up the engine."""

    @abstractmethod
    def answer_now(self) -> None:
        """Ends the thought, so that the model answers. Thread-safe."""

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """The token counts so far."""


class _Content:
    """The reasoning, answer text and tool calls of a reply so far.

    Text is kept as strings, since an object for each token would slow the garbage collector.
    """

    def __init__(self) -> None:
        self.reasoning, self.text, self.calls = list[str](), list[str](), list[CallDelta]()

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.call:
                self.calls.append(delta.call)
            elif delta.reasoning:
                self.reasoning.append(delta.reasoning)
            else:
                self.text.append(delta.text)


class SingleGeneration(Generation):
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        params: SamplingParams,
        new_parser: Callable[[], ReplyParser],
        new_guide: Callable[[ReplyParser], ReplyGuide | None],
    ) -> None:
        self.prompt, self.params, self.requests = prompt, params, [request]
        # Replies to one prompt share the list, which the first of them fills.
        self.prompt_logprobs: list[Logprobs] | None = [] if request.scores_prompt else None
        self._request, self._new_parser, self._parser = request, new_parser, new_parser()
        self._guide = request.guide = new_guide(self._parser)
        self._logprobs: list[Logprobs] = []
        self._content = _Content()
        self._sent_logprobs = 0
        self._first: float | None = None  # the times of the first token and of the last
        self._last: float | None = None

    @property
    def usage(self) -> Usage:
        return self._usage(self._request.generated, self._parser)

    def listen(self, listener: Listener) -> None:
        def on_update(update: Update) -> None:
            try:
                events = self._events(update)
            except Exception as error:  # one reply's fault must not stop the engine
                events = [Failed(error)]
            if update.finish_reason:
                self._request.listener = ignore  # or a reference cycle would keep this alive
            if events:
                listener(events)

        self._request.listener = on_update

    def answer_now(self) -> None:
        if self._guide:
            self._guide.thought.interrupt()

    def _events(self, update: Update) -> list[Event]:
        outputs, request, now = update.outputs, self._request, update.time
        if update.scored:
            scores, outputs = outputs[: update.scored], outputs[update.scored :]
            if request.scores_prompt and (known := self.prompt_logprobs) is not None:
                known += [output.logprobs for output in scores if output.logprobs]
                del known[request.prompt_length - 1 :]  # the last row predicts no prompt token
            if not (outputs or update.finish_reason):
                return []
        if update.error and not outputs:
            return [Failed(update.error)]
        events: list[Event] = [Start(self.prompt_logprobs)] if self._first is None else []
        for output in outputs:
            events.append(Token(request, now, self._last))
            self._first, self._last = self._first or now, now
            if output.logprobs:
                self._logprobs.append(output.logprobs)
        if update.error:
            return [*self._add_content(events, last=False), Failed(update.error)]
        if not update.finish_reason:
            return self._add_content(events, last=False)
        tokens: Sequence[int] = request.tokens[request.prompt_length :]
        if update.hypotheses:  # a beam search has no guide, and is parsed only now
            self._first = self._last = update.time
            self._parse(tokens := update.hypotheses[0].tokens, self._parser)
        else:
            self._parser.flush()
        self._add_content(events, last=True)
        reply = self._reply(tokens, self._parser, self._content, update.finish_reason, update.time)
        others = [self._alternative(beam, update.time) for beam in update.hypotheses[1:]]
        self.reply = replace(reply, alternatives=others or None)
        return [
            *events,
            End(
                self.reply,
                reply.finish_reason == "stop" and not self._parser.stop,
                self._parser.stop,
            ),
        ]

    def _add_content(self, events: list[Event], *, last: bool) -> list[Event]:
        """Appends the reply's new deltas and logprobs to `events`, and returns that list."""
        parser, hides = self._parser, self.params.think == "hide"
        self._content.add(deltas := parser.take())
        events += [delta for delta in deltas if not delta.reasoning] if hides else deltas
        if self._logprobs and (last or not (hides and parser.undecided)):
            hidden = parser.reasoning_tokens if hides else 0
            events += self._logprobs[max(self._sent_logprobs, hidden) :]
            self._sent_logprobs = len(self._logprobs)
        return events

    def _alternative(self, beam: Hypothesis, now: float) -> Reply:
        self._parse(beam.tokens, parser := self._new_parser())
        (content := _Content()).add(parser.take())
        return self._reply(beam.tokens, parser, content, beam.finish_reason, now)

    def _parse(self, tokens: Sequence[int], parser: ReplyParser) -> None:
        for token in tokens:
            if token not in self._request.stop_tokens:
                parser.feed(token)
        parser.flush()

    def _reply(
        self,
        tokens: Sequence[int],
        parser: ReplyParser,
        content: _Content,
        reason: FinishReason,
        now: float,
    ) -> Reply:
        request, guide = self._request, self._guide
        reason = "length" if guide and guide.looped else "stop" if parser.stop else reason
        calls = joined(content.calls)
        arrival, decoding = request.arrival or now, (self._last or 0) - (self._first or 0)
        has_thought = parser.reasoning_tokens and not parser.thinking
        return Reply(
            reasoning="" if self.params.think == "hide" else "".join(content.reasoning),
            text="".join(content.text),
            finish_reason="tool_calls"
            if calls and reason == "stop" and not parser.stop
            else reason,
            token_ids=list(tokens),
            usage=self._usage(len(tokens), parser),
            timings=Timings(
                time_to_first_token=self._first and self._first - arrival,
                tokens_per_second=(len(tokens) - 1) / decoding if decoding > 0 else None,
                total_time=now - arrival,
                drafted_tokens=request.drafted,
                accepted_tokens=request.accepted,
            ),
            logprobs=None if request.sampling.logprobs is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            thinking_ended=((guide and guide.cut) or "model") if has_thought else None,
            tool_calls=calls,
        )

    def _usage(self, generated: int, parser: ReplyParser) -> Usage:
        prompt, cached = self._request.prompt_length, self._request.cached_tokens or 0
        return Usage(prompt, cached, generated, parser.reasoning_tokens, prompt + generated)
