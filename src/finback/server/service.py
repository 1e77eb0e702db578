"""What all routes share: the model, whether it is ready, and who may queue for it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request

from finback.api import LLM
from finback.engine.status import Dispatcher
from finback.errors import FinbackError
from finback.generation.generation import Generation
from finback.hub.catalog import CATALOG
from finback.hub.dummy import SUFFIX
from finback.options import ServeOptions
from finback.server.errors import ApiError
from finback.server.metrics import Metrics

_RETRY = {"Retry-After": "1"}


class Service:
    def __init__(self, llm: LLM, options: ServeOptions) -> None:
        self.llm, self.created = llm, int(time.time())
        self.names = list(options.served_model_name or [llm.name])
        # Unless it was given names of its own, it answers to its Hub id and its short name alike.
        source = llm.model.checkpoint.name.removesuffix(SUFFIX)
        short = [name for name, entry in CATALOG.items() if entry.repo == source]
        self._aliases = [] if options.served_model_name else [source, *short]
        self.metrics = Metrics(options.metrics_prefix, self.names[0])
        # By their response, with its API key and completion's id, which a client may use twice.
        self.under_way: dict[object, tuple[tuple[str, str], Sequence[Generation]]] = {}
        self._max_queue = options.max_queue
        self._engine: Dispatcher | None = None
        self._admitted = 0

    def load(self) -> None:
        self._engine = self.metrics.engine = self.llm.load()

    @property
    def failure(self) -> FinbackError | None:
        return self._engine.failure if self._engine else None

    def engine(self) -> Dispatcher:
        """If it can take work."""
        if self._engine is None:
            raise ApiError(503, "The model is still loading.", code="loading", headers=_RETRY)
        if self.failure:
            raise ApiError(503, str(self.failure), code="engine_stopped")
        return self._engine

    def name(self, asked: str | None) -> str:
        if asked and asked not in self.names and asked not in self._aliases:
            message = f"There is no model {asked!r:.200} here. Ask for {' or '.join(self.names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or self.names[0]

    @contextmanager
    def admit(self, sequences: int) -> Iterator[Dispatcher]:
        engine = self.engine()
        room = sum(status.max_requests for status in engine.statuses()) + self._max_queue
        if sequences > room:
            raise ApiError(
                400,
                f"The request has {sequences} sequences, but the server takes {room} at a time. "
                "Split it, or raise --max-queue.",
            )
        if self._admitted + sequences > room:
            self.metrics.refused.inc()
            raise ApiError(429, "The queue is full. Try again.", code="queue_full", headers=_RETRY)
        self._admitted += sequences
        try:
            yield engine
        finally:
            self._admitted -= sequences


async def _current(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Current = Annotated[Service, Depends(_current)]
