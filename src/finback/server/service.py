"""The state that all routes share: the models, and the replies in progress."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Self

from fastapi import Depends, Request

from finback.api import LLM, Embedder
from finback.api.presets import Preset, preset_for
from finback.errors import FinbackError, InputError
from finback.generation.defaults import Defaults
from finback.generation.generation import Generation
from finback.options import LoadOptions, ServeOptions
from finback.server.errors import ApiError
from finback.server.instance import Instance, still_loading
from finback.server.manager import Manager
from finback.server.metrics import Metrics
from finback.server.offers import MachineOffers, Offer, OfferMaker, Offers

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self, offers: Offers, budget: int, options: ServeOptions, *, has_one_model: bool = False
    ) -> None:
        self.offers, self.metrics = offers, Metrics(options.metrics_prefix)
        self.manager = Manager(budget, options, self.metrics, keeps_loaded=has_one_model)
        self.has_one_model, self.may_download = has_one_model, False
        # Keyed by response, since a client may reuse a completion's id. Each value starts with the
        # API key and that id.
        self.under_way: dict[object, tuple[tuple[str, str], Sequence[Generation]]] = {}
        self._last_used: dict[tuple[str, bool], str] = {}  # model names, by API key and `embeds`
        self._is_ready = False

    @classmethod
    def of_one(
        cls,
        model: LLM | Embedder,
        preset: Preset,
        load: LoadOptions,
        options: ServeOptions,
        defaults: Defaults,
    ) -> Self:
        """Returns a service whose one model is loaded at the start and stays loaded."""
        offer = Offer.of(preset, load, model.planned, defaults)
        if options.served_model_name:
            offer.names, offer.aliases = options.served_model_name, []
        service = cls(Offers([offer]), offer.hardware.memory, options, has_one_model=True)
        metrics = service.metrics.of(offer.names[0])
        instance = Instance(offer, model, offer.stamp(), metrics, options.max_queue)
        service.manager.instances.append(instance)
        return service

    @classmethod
    def of_several(
        cls, names: Sequence[str], load: LoadOptions, options: ServeOptions, defaults: Defaults
    ) -> Self:
        """Returns a service that loads models on demand.

        If `names` is empty, it serves every model on the machine.
        """
        for flag, given in {
            "--served-model-name": options.served_model_name,
            "--draft-model": load.draft_model,
            "--lora": load.lora,
            "--revision": load.revision,
        }.items():
            if given:
                raise InputError(f"{flag} is about one model. Name just that one, or use a preset.")
        maker = OfferMaker(load, defaults)
        named = [maker.offer(preset_for(name)) for name in dict.fromkeys(names)]
        return cls(Offers(named) if names else MachineOffers(maker), maker.budget, options)

    def load(self) -> None:
        """Loads the server's only model, or downloads its named models, and marks the server ready.

        Named models are downloaded here, never by a request.
        """
        if self.has_one_model:
            [instance] = self.manager.instances
            instance.load()
            instance.stamp = instance.stamp or instance.offer.stamp()  # after a first download
        elif not isinstance(self.offers, MachineOffers):
            self.offers.all = list(filter(_download, self.offers.all))
        self._is_ready = True

    def check_ready(self) -> None:
        if not self._is_ready:
            raise still_loading()
        if failure := self.failure:
            raise ApiError(503, str(failure), code="engine_stopped")

    @property
    def failure(self) -> FinbackError | None:
        """The error that stops a single-model server until it is restarted or its files change."""
        for instance in self.manager.instances if self.has_one_model else ():
            if instance.failure and instance.offer.stamp() in ("", instance.stamp):
                return instance.failure
        return None

    async def find(self, name: str | None, client: str, *, embeds: bool = False) -> Offer:
        """Finds a model by name. With no name, returns the model that this API key last used for
        the same purpose, or the first model if there is none."""
        if not (found := self._find(name, client, embeds)):
            await asyncio.to_thread(self.offers.refresh)
            found = self._find(name, client, embeds)
        if not found:
            raise self.offers.unknown(name, embeds=embeds)
        return found

    async def offer(self, name: str | None, client: str, *, embeds: bool = False) -> Offer:
        """Finds a model by name, and checks that it is of the kind that the request needs.

        It must be an embedding model if `embeds` is true, and a generative model otherwise.
        """
        offer = await self.find(name, client, embeds=embeds)
        if bool(offer.dimensions) != embeds:
            cause = "makes no embeddings" if embeds else "is an embedding model, and writes no text"
            raise ApiError(400, f"{offer.names[0]} {cause}. Name another model.", param="model")
        self._last_used[client, embeds] = offer.names[0]
        return offer

    def use(
        self,
        offer: Offer,
        keep_alive: float | None = None,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> AbstractAsyncContextManager[Instance]:
        if not self.has_one_model:  # a single model's tokenizer works while its weights load
            self.check_ready()
        return self.manager.use(offer, keep_alive, before_waiting)

    def close(self) -> None:
        for instance in self.manager.instances:
            if not instance.is_retired or instance.users:
                instance.close()

    def _find(self, name: str | None, client: str, embeds: bool) -> Offer | None:
        if name:
            return self.offers.find(name)
        last = self._last_used.get((client, embeds))
        fitting = (offer for offer in self.offers.all if bool(offer.dimensions) == embeds)
        return (self.offers.find(last) if last else None) or next(fitting, None)


def _download(offer: Offer) -> bool:
    try:
        planned = offer.open().planned
        for each in filter(None, (planned, planned.draft)):
            each.stored_weights()
    except FinbackError as error:
        log.error("%s is not offered. %s", offer.names[0], error)
        return False
    return True


async def _current(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _client(request: Request) -> str:
    return str(request.state.client)


Current = Annotated[Service, Depends(_current)]
Client = Annotated[str, Depends(_client)]  # a hash of the request's API key
