"""What all routes share: the models, and the replies that are under way."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated

from fastapi import Depends, Request

from finback.api import LLM
from finback.errors import FinbackError
from finback.generation.generation import Generation
from finback.options import ServeOptions
from finback.server.instance import Instance
from finback.server.metrics import Metrics
from finback.server.offers import Offer, Offers


class Service(ABC):
    """Of one model here, or of several in manager.py."""

    may_download = False

    def __init__(self, offers: Offers, options: ServeOptions) -> None:
        self.offers, self.metrics = offers, Metrics(options.metrics_prefix)
        self.instances: list[Instance] = []  # that hold memory
        # By their response, with its API key and completion's id, which a client may use twice.
        self.under_way: dict[object, tuple[tuple[str, str], Sequence[Generation]]] = {}

    @abstractmethod
    def load(self) -> None:
        """The long work before it is ready, on a thread of its own."""

    @abstractmethod
    def check_ready(self) -> None: ...

    @abstractmethod
    def use(
        self,
        offer: Offer,
        keep_alive: float | None = None,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> AbstractAsyncContextManager[Instance]:
        """The model, which stays loaded meanwhile and for `keep_alive` seconds more."""

    @abstractmethod
    def unload(self, offer: Offer) -> None:
        """Once its replies have ended, if it can be loaded again."""

    @property
    def failure(self) -> FinbackError | None:
        """Why it will never answer again, if so."""
        return None

    async def offer(self, name: str | None) -> Offer:
        """With no name, the one that was used last, or else the first."""
        if not (name or self.offers.all) or (name and not self.offers.find(name)):
            await asyncio.to_thread(self.offers.refresh)
        recent = [each.offer for each in sorted(self.instances, key=lambda each: -each.last_used)]
        if found := self.offers.find(name) if name else next(iter(recent + self.offers.all), None):
            return found
        raise self.offers.unknown(name)

    def close(self) -> None:
        for instance in self.instances:
            instance.close()


class OneModel(Service):
    """It is loaded at the start, and stays."""

    def __init__(self, llm: LLM, options: ServeOptions) -> None:
        offer = Offer.of(llm.name, llm.plan, options.served_model_name)
        super().__init__(Offers([offer]), options)
        self.instance = Instance(offer, self.metrics.of(offer.names[0]), options.max_queue)
        self.instance.llm, self.instance.memory = llm, llm.plan.held_memory
        self.instances.append(self.instance)

    def load(self) -> None:
        self.instance.load()

    def check_ready(self) -> None:
        self.instance.engine()

    @asynccontextmanager
    async def use(
        self,
        offer: Offer,
        keep_alive: float | None = None,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[Instance]:
        yield self.instance

    def unload(self, offer: Offer) -> None:
        pass

    @property
    def failure(self) -> FinbackError | None:
        return self.instance.failure


async def _current(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Current = Annotated[Service, Depends(_current)]
