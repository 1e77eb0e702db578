"""The `LLM` class."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from finback.api.presets import Preset, preset_for
from finback.api.stream import Stream
from finback.chat.messages import Messages
from finback.chat.prompt import Prompt
from finback.engine.request import Request
from finback.engine.status import Dispatcher
from finback.errors import ClosedError, InputError
from finback.generation.inbox import OutputInbox
from finback.generation.reply import Reply
from finback.loading.hardware import detect
from finback.loading.load import load
from finback.loading.model import Model
from finback.loading.planned import Planned
from finback.loading.prepare import announce, prepare
from finback.options import LoadOptions, SamplingParams
from finback.quant.encoding import Floats

log = logging.getLogger(__name__)
T = TypeVar("T")


class LLM:
    """An open model. Calls from several threads run together, in one batch.

    `model` is a short name, a preset, a Hub id, a folder or a file; `options` are `LoadOptions`.
    With `lazy`, the weights are fetched and loaded only once a valid request needs them.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, lazy: bool = False, **options: Any
    ) -> None:
        preset = preset_for(model)
        chosen = preset.load_options(LoadOptions(**options))
        self._adopt(preset, *prepare(preset.model, chosen, detect(chosen)))
        if not lazy:
            self.load()

    @classmethod
    def from_plan(cls, name: str, model: Model, planned: Planned) -> Self:
        """Returns a lazy LLM for a model that the caller has opened and planned."""
        llm = cls.__new__(cls)
        llm._adopt(Preset(name, name), model, planned)
        return llm

    def _adopt(self, preset: Preset, model: Model, planned: Planned) -> None:
        announce(planned)
        self.name, self.defaults = preset.name, preset.defaults
        self.model, self.planned = model, planned
        self.plan, self.options = planned.plan, planned.plan.options
        self.config, self.tokenizer = self.model.config, self.model.tokenizer
        self.prompter, self.requests = self.model.prompter, self.model.request_builder(self.context)
        self._engine: Dispatcher | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.plan.context

    def load(self) -> Dispatcher:
        """Loads the weights if they are not loaded yet, and returns the engine that runs them."""
        with self._lock:
            if self._closed:
                raise ClosedError
            if self._engine is None:
                self._engine, context = load(self.planned, self.tokenizer)
                weakref.finalize(self, self._engine.close)
                if context < self.context:
                    log.info("The ranks' memory holds a context of %d tokens.", context)
                    self.plan = replace(self.plan, context=context)
                    self.requests = self.model.request_builder(context)
            return self._engine

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Reply:
        """Answers a question, or the last message of a chat."""
        with self.stream(messages, params) as stream:
            return stream.result()

    def stream(self, messages: Messages, params: SamplingParams | None = None) -> Stream:
        """Answers as `chat` does, but gives the reply piece by piece."""
        params = self.with_defaults(_checked(params))
        return self._start([(self.chat_prompt(messages, params), params)])[0]

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Returns a chat's options with the preset's defaults filled in."""
        return self.defaults.for_chat(params, thinks=self.prompter.thinks)

    def chat_prompt(self, messages: Messages, params: SamplingParams) -> Prompt:
        return self.prompter.prompt(messages, params, self.defaults.system)

    def generate(
        self,
        prompts: str | Iterable[str | Iterable[int]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Reply]:
        """Continues raw prompts, as one batch: no template, and no reasoning is split off."""
        raw = [
            self.requests.raw_prompt(p)
            for p in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        given = params if isinstance(params, Sequence) else [params] * len(raw)
        each = [self.defaults.for_raw_text(_checked(own)) for own in given]
        if len(each) != len(raw):
            raise InputError(f"There are {len(raw)} prompts, but {len(each)} sets of parameters.")
        with ExitStack() as running:
            streams = [running.enter_context(s) for s in self._start(zip(raw, each, strict=True))]
            return [stream.result() for stream in streams]

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """Returns the logits after each of the tokens, as [tokens, vocabulary]."""
        tokens = list(token_ids) if isinstance(token_ids, Iterator) else token_ids
        request, engine = self._valid(lambda: self.requests.scoring(tokens))
        logits = np.empty((request.prompt_length, self.config.vocab_size), np.float32)
        inbox = OutputInbox(request)
        engine.submit([request])
        try:
            for row in logits:
                row[:] = inbox.get_output().logits
        finally:
            self._cancel(request)
        return logits

    def close(self) -> None:
        """Ends all requests, and frees the threads and the memory."""
        with self._lock:
            self._closed = True
        if self._engine:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, prompts: Iterable[tuple[Prompt, SamplingParams]]) -> list[Stream]:
        asked = list(prompts)
        generations, engine = self._valid(lambda: [self.requests.generation(*a) for a in asked])
        streams = [Stream(generation, self._cancel) for generation in generations]
        engine.submit(request for generation in generations for request in generation.requests)
        return streams

    def _valid(self, build: Callable[[], T]) -> tuple[T, Dispatcher]:
        """Calls `build` to make requests, loads the model, and returns the requests and the engine.

        Building comes first, so that bad input is refused early. It is repeated if loading has
        shortened the context.
        """
        context, built, engine = self.context, build(), self.load()
        return (built if context == self.context else build()), engine

    def _cancel(self, request: Request) -> None:
        if self._engine:
            self._engine.cancel(request)


def _checked(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params must be a finback.SamplingParams, not {params!r:.60}.")
    return params or SamplingParams()
