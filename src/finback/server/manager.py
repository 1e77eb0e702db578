"""Several models in one budget of memory. Each is loaded when it is asked for.

Loads take turns, in the order in which they were asked for. One that needs room retires the idlest
models. A retired model takes no new request, and goes once its replies have ended, so that none is
cut short and a busy model cannot keep another out.
"""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from finback import machine
from finback.api import LLM
from finback.errors import FinbackError, InputError
from finback.formats.base import Checkpoint
from finback.hub.locate import open_checkpoint
from finback.loading.hardware import detect, with_providers
from finback.loading.plan import needed_format, plan
from finback.options import LoadOptions, ServeOptions
from finback.runners.plan import UNLIMITED, Plan
from finback.server import limits
from finback.server.errors import ApiError
from finback.server.instance import Instance, still_loading
from finback.server.offers import MachineOffers, Offer, Offers
from finback.server.service import Service

log = logging.getLogger(__name__)

# Unless --kv-cache-memory is given, a model's cache may take this share of the budget, or if that
# is more, room for so many tokens.
_CACHE_SHARE, _LEAST_TOKENS = 1 / 8, 16384


class Manager(Service):
    def __init__(self, names: Sequence[str], load: LoadOptions, options: ServeOptions) -> None:
        """With no names, it offers all that are on the machine."""
        for flag, given in {
            "--served-model-name": options.served_model_name,
            "--draft-model": load.draft_model,
            "--revision": load.revision,
        }.items():
            if given:
                raise InputError(f"{flag} is about one model. Name just that one.")
        self._hardware = detect(load)
        self.budget = self._hardware.memory
        self._load, self._options = replace(load, max_memory=self.budget), options
        self._named = [(name, self._plan(self._open(name))) for name in dict.fromkeys(names)]
        offers = [Offer.of(*each) for each in self._named]
        super().__init__(Offers(offers) if names else MachineOffers(self._plan), options)
        self._ready, self._turn, self._released = False, asyncio.Lock(), asyncio.Event()
        self._current: dict[str, tuple[Instance, asyncio.Task[None]]] = {}  # by their sources
        self._timers: dict[Instance, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._leaving: set[Instance] = set()

    def load(self) -> None:
        """Named models are downloaded now, so that no request can start that."""
        while self._named:
            name, chosen = self._named.pop()
            try:
                if chosen.graph:
                    chosen.checkpoint.weights(chosen.graph.shapes, chosen.config.mtp_modules)
            except FinbackError as error:
                log.error("%s is not offered. %s", name, error)
                self.offers.all = [offer for offer in self.offers.all if offer.source != name]
        self._ready = True

    def check_ready(self) -> None:
        if not self._ready:
            raise still_loading()

    @asynccontextmanager
    async def use(
        self,
        offer: Offer,
        keep_alive: float | None = None,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[Instance]:
        self.check_ready()
        instance, loading = self._instance(offer)
        if not loading.done() and instance.users >= limits.WAITING_FOR_A_LOAD:
            raise instance.queue_full()
        seconds = self._options.keep_alive if keep_alive is None else keep_alive
        instance.keep_alive = seconds if seconds >= 0 else math.inf
        instance.users += 1
        try:
            if not loading.done():
                before_waiting()
            await asyncio.shield(loading)
            yield instance
        finally:
            instance.users, instance.last_used = instance.users - 1, time.time()
            self._review(instance)

    def unload(self, offer: Offer) -> None:
        if offer.source in self._current:
            self._retire(self._current[offer.source][0])

    def _instance(self, offer: Offer) -> tuple[Instance, asyncio.Task[None]]:
        if offer.source in self._current and self._current[offer.source][0].failure:
            self.unload(offer)
        if offer.source not in self._current:
            instance = Instance(offer, self.metrics.of(offer.names[0]), self._options.max_queue)
            self._current[offer.source] = instance, self._start(self._bring(instance))
        return self._current[offer.source]

    async def _bring(self, instance: Instance) -> None:
        name = instance.offer.names[0]
        try:
            async with self._turn:
                if not instance.users:  # all have left while it waited
                    return self._retire(instance)
                chosen = await asyncio.to_thread(
                    lambda: self._plan(self._open(instance.offer.source))
                )
                # A GPU's cache takes all that is free, and the cache of ONNX Runtime has no bound.
                alone = chosen.gpu or chosen.graph is None or self._hardware.processes > 1
                instance.memory = self.budget if alone else min(chosen.held_memory, self.budget)
                await self._make_room(instance.memory)
                options, began = vars(chosen.options), time.perf_counter()
                instance.llm = await asyncio.to_thread(
                    LLM, instance.offer.source, lazy=True, **options
                )
                await asyncio.to_thread(instance.load)
                self.instances.append(instance)
                instance.offer.context = instance.llm.context  # ranks may find room for less
                log.info("Loaded %s in %.1f s.", name, time.perf_counter() - began)
        except Exception as error:
            self._retire(instance)
            log.error("%s could not be loaded. %s", name, error)
            if isinstance(error, FinbackError):
                raise ApiError(
                    500, f"{name} could not be loaded. {error}", code="load_failed"
                ) from None
            raise
        return self._review(instance)

    async def _make_room(self, needed: int) -> None:
        while sum(each.memory for each in self.instances) + needed > self.budget:
            self._released.clear()
            staying = sorted(
                filter(self._is_current, self.instances),
                key=lambda each: (each.users > 0, each.last_used),
            )
            while sum(each.memory for each in staying) + needed > self.budget:
                self._retire(staying.pop(0))
            await self._released.wait()

    def _is_current(self, instance: Instance) -> bool:
        return self._current.get(instance.offer.source, [None])[0] is instance

    def _retire(self, instance: Instance) -> None:
        if self._is_current(instance):
            del self._current[instance.offer.source]
        self._review(instance)

    def _review(self, instance: Instance) -> None:
        """Of one that is loaded and idle: unloads it if it is retired, or sets when it will be."""
        if timer := self._timers.pop(instance, None):
            timer.cancel()
        if instance.users or instance not in self.instances or instance in self._leaving:
            return
        if not self._is_current(instance):
            self._leaving.add(instance)
            self._start(self._remove(instance))
        elif instance.keep_alive < math.inf:
            self._timers[instance] = asyncio.get_running_loop().call_later(
                instance.keep_alive, self._expire, instance
            )

    def _expire(self, instance: Instance) -> None:
        if not instance.users:
            self._retire(instance)

    async def _remove(self, instance: Instance) -> None:
        await asyncio.to_thread(_give_back, instance)
        self.instances.remove(instance)
        self._leaving.remove(instance)
        self._released.set()
        log.info("Unloaded %s.", instance.offer.names[0])

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It goes on even if the request that caused it ends."""

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # which has been logged

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task

    def _open(self, name: str) -> Checkpoint:
        return open_checkpoint(name, self._load, format=needed_format(self._load, self._hardware))

    def _plan(self, checkpoint: Checkpoint) -> Plan:
        """As if it were alone, but with a cache that leaves room for others."""
        hardware = with_providers(self._hardware, checkpoint)
        alone = plan(checkpoint, self._load, hardware)
        if alone.refusal:
            raise FinbackError(f"{alone.refusal} {alone.advice}")
        if (
            self._load.kv_cache_memory
            or alone.gpu
            or alone.graph is None
            or self.budget == UNLIMITED
        ):
            return alone
        each = alone.size.kv_per_token
        wanted = max(
            int(self.budget * _CACHE_SHARE) // each, _LEAST_TOKENS, self._load.max_model_len or 0
        )
        most = alone.cache_bytes(alone.page_count * alone.page_size)
        memory = min((wanted + alone.page_size) * each, most)
        return plan(checkpoint, replace(self._load, kv_cache_memory=memory), hardware)


def _give_back(instance: Instance) -> None:
    instance.close()
    del instance.llm
    gc.collect()
    machine.release_free_memory()
