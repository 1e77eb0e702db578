"""One model, from when it is asked for until it is unloaded, and who may queue for it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from finback.api import LLM
from finback.engine.status import Dispatcher
from finback.errors import FinbackError
from finback.server.errors import RETRY, ApiError
from finback.server.metrics import ModelMetrics
from finback.server.offers import Offer


class Instance:
    llm: LLM  # once it is open

    def __init__(self, offer: Offer, metrics: ModelMetrics, max_queue: int) -> None:
        self.offer, self.metrics = offer, metrics
        self.memory = 0  # bytes that it may come to hold
        self.users, self.last_used = 0, time.time()
        self.keep_alive = math.inf  # seconds
        self._engine: Dispatcher | None = None
        self._max_queue, self._admitted = max_queue, 0

    def load(self) -> None:
        self._engine = self.metrics.engine = self.llm.load()

    def close(self) -> None:
        if self.metrics.engine is self._engine:
            self.metrics.engine = None
        self.llm.close()

    @property
    def failure(self) -> FinbackError | None:
        return self._engine.failure if self._engine else None

    def engine(self) -> Dispatcher:
        """If it can take work."""
        if self._engine is None:
            raise still_loading()
        if self.failure:
            raise ApiError(503, str(self.failure), code="engine_stopped")
        return self._engine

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
            raise self.queue_full()
        self._admitted += sequences
        try:
            yield engine
        finally:
            self._admitted -= sequences

    def queue_full(self) -> ApiError:
        self.metrics.refused.inc()
        return ApiError(429, "The queue is full. Try again.", code="queue_full", headers=RETRY)


def still_loading() -> ApiError:
    return ApiError(503, "The model is still loading.", code="loading", headers=RETRY)
