"""Loads models on demand, and unloads them to stay within a memory budget.

Requests for models that are not loaded wait in one FIFO queue. A load that needs memory drains the
least recently used models: they take no new request, and are unloaded once their replies have
ended. So no reply is cut short, and a busy model cannot keep another out. If every client that
wanted the load has disconnected by then, the draining is cancelled.
"""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from finback import machine
from finback.errors import FinbackError
from finback.hub.repo import no_downloads
from finback.options import ServeOptions
from finback.server import limits
from finback.server.errors import ApiError
from finback.server.instance import Instance, queue_full
from finback.server.metrics import Metrics
from finback.server.offers import Offer
from finback.server.threads import in_background

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60


@dataclass(eq=False)
class _Waiter:
    offer: Offer
    stamp: str  # identifies the model's files as they were when the request came
    instance: asyncio.Future[Instance]


class Manager:
    def __init__(
        self, budget: int, options: ServeOptions, metrics: Metrics, *, keeps_loaded: bool
    ) -> None:
        """Creates a model manager with no model loaded.

        If `keeps_loaded` is true, a loaded model is replaced only by a newer version of itself.
        """
        self.budget, self._options, self._metrics = budget, options, metrics
        self.instances: list[Instance] = []  # the models that hold memory
        self._keeps_loaded = keeps_loaded
        self._waiters: list[_Waiter] = []
        self._is_serving_queue, self._changed = False, asyncio.Event()
        self._failed_loads: dict[tuple[str, str], str] = {}  # causes, by key and stamp
        self._timers: dict[Instance, asyncio.TimerHandle] = {}
        self._unloading: set[Instance] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(
        self,
        offer: Offer,
        keep_alive: float | None = None,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[Instance]:
        """Keeps a model loaded while it is in use, loading it first if needed. `keep_alive` stays
        in force for later requests."""
        stamp = await asyncio.to_thread(offer.stamp)
        if instance := self._usable(offer, stamp):
            instance.users += 1
        else:
            before_waiting()
            instance = await self._wait_for(offer, stamp)
        if keep_alive is not None:
            self._set_keep_alive(instance, keep_alive)
        try:
            yield instance
        finally:
            self._release(instance)

    def unload(self, offer: Offer) -> None:
        """Unloads a model as soon as it is idle."""
        for instance in () if self._keeps_loaded else self._instances_of(offer):
            instance.keep_alive = 0
            self._review(instance)

    def _instances_of(self, offer: Offer) -> list[Instance]:
        return [each for each in self.instances if each.offer.key == offer.key]

    def _usable(self, offer: Offer, stamp: str) -> Instance | None:
        for instance in self._instances_of(offer):
            # A loaded model keeps working if its files are deleted, and a first download does not
            # count as a change.
            is_current = stamp == instance.stamp or not (
                stamp and instance.stamp and instance.is_loaded
            )
            works = self._keeps_loaded or not instance.failure
            if is_current and works and not (instance.is_draining or instance.is_retired):
                return instance
        return None

    async def _wait_for(self, offer: Offer, stamp: str) -> Instance:
        if len(self._waiters_for(offer)) >= limits.WAITING_FOR_A_LOAD:
            raise queue_full(self._metrics.of(offer.names[0]))
        waiter = _Waiter(offer, stamp, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        if not self._is_serving_queue:
            self._is_serving_queue = True
            self._start(self._serve_queue())
        try:
            return await asyncio.shield(waiter.instance)
        except asyncio.CancelledError:
            if not waiter.instance.done():
                self._waiters.remove(waiter)
                self._changed.set()
            elif not waiter.instance.exception():
                self._release(waiter.instance.result())
            raise

    def _waiters_for(self, offer: Offer) -> list[_Waiter]:
        return [waiter for waiter in self._waiters if waiter.offer.key == offer.key]

    async def _serve_queue(self) -> None:
        while self._waiters:
            offer = self._waiters[0].offer
            waiters, stamp = self._waiters_for(offer), await asyncio.to_thread(offer.stamp)
            for waiter in waiters:
                waiter.stamp = stamp
            try:
                if not self._usable(offer, stamp):
                    await self._load(offer, stamp)
            except Exception as error:
                if await asyncio.to_thread(offer.stamp) == stamp:  # changed files get another try
                    self._fail(offer, stamp, error)
            self._admit_waiters()
            for instance in self.instances:
                self._review(instance)
        self._is_serving_queue = False

    def _admit_waiters(self) -> None:
        for waiter in list(self._waiters):
            if instance := self._usable(waiter.offer, waiter.stamp):
                instance.users += 1
                self._waiters.remove(waiter)
                waiter.instance.set_result(instance)

    def _fail(self, offer: Offer, stamp: str, error: Exception) -> None:
        message = f"{offer.names[0]} could not be loaded. {error}"
        log.error("%s", message)
        if isinstance(error, FinbackError):
            status, code = (500, "load_failed") if stamp else (404, "model_not_found")
            error = ApiError(status, message, code=code)
        for waiter in self._waiters_for(offer):
            if waiter.stamp == stamp:
                self._waiters.remove(waiter)
                waiter.instance.set_exception(error)

    async def _load(self, offer: Offer, stamp: str) -> None:
        """Loads a model, evicting other models if it needs their memory.

        All possible checks come before any eviction. If the load fails, the evicted models are
        reloaded.
        """
        if cause := self._failed_loads.get((offer.key, stamp)):
            raise FinbackError(cause)
        began = time.perf_counter()
        instance = await in_background(partial(self._open, offer, stamp))
        for outdated in self._instances_of(offer):
            instance.keep_alive = outdated.keep_alive
            self._retire(outdated)
        if (evicted := await self._make_room(instance)) is None:
            return
        try:
            await in_background(no_downloads()(instance.load))
        except Exception as error:
            if evicted:  # so that a client that retries does not evict them again and again
                self._failed_loads[failed := (offer.key, stamp)] = str(error)
                asyncio.get_running_loop().call_later(
                    _RETRY_SECONDS, self._failed_loads.pop, failed
                )
            for each in evicted:
                self._start(self._restore(each.offer, each.keep_alive))
            raise
        instance.is_retired = await asyncio.to_thread(offer.stamp) not in ("", stamp)
        self.instances.append(instance)
        log.info("Loaded %s in %.1f s.", offer.names[0], time.perf_counter() - began)

    def _open(self, offer: Offer, stamp: str) -> Instance:
        with no_downloads():
            model = offer.open()
            model.planned.stored_weights()  # which checks each tensor's name and shape
        metrics = self._metrics.of(offer.names[0])
        instance = Instance(offer, model, stamp, metrics, self._options.max_queue)
        self._set_keep_alive(instance, self._options.keep_alive)
        return instance

    async def _make_room(self, new: Instance) -> list[Instance] | None:
        """Evicts models until `new` fits, and returns them. Returns None if no request is waiting
        for `new` any more."""
        evicted: list[Instance] = []
        try:
            while sum(each.reserved for each in [*self.instances, new]) > self.budget:
                if not self._waiters_for(new.offer):
                    return None
                victims = self._victims(new)
                for instance in self.instances:
                    instance.is_draining = instance in victims
                if not any(victim.users for victim in victims):
                    evicted += (victim for victim in victims if not victim.failure)
                    for victim in victims:
                        self._retire(victim)
                self._admit_waiters()
                self._changed.clear()
                await self._changed.wait()
        finally:
            for instance in self.instances:
                instance.is_draining = False
        self._admit_waiters()
        return evicted

    def _victims(self, new: Instance) -> list[Instance]:
        """Returns the further models to evict so that `new` fits, least recently used first."""
        staying = sorted(
            (each for each in self.instances if not each.is_retired),
            key=lambda i: (i.users > 0, not i.is_draining, i.keep_alive == math.inf, i.last_used),
        )
        victims = []
        while sum(each.reserved for each in [*staying, new]) > self.budget:
            victims.append(staying.pop(0))
        return victims

    async def _restore(self, offer: Offer, keep_alive: float) -> None:
        with suppress(FinbackError):  # the error has been logged
            async with self.use(offer, keep_alive):
                pass

    def _set_keep_alive(self, instance: Instance, seconds: float) -> None:
        instance.keep_alive = math.inf if seconds < 0 or self._keeps_loaded else seconds

    def _release(self, instance: Instance) -> None:
        instance.users, instance.last_used = instance.users - 1, time.time()
        self._review(instance)
        self._changed.set()

    def _retire(self, instance: Instance) -> None:
        instance.is_retired = True
        self._review(instance)

    def _review(self, instance: Instance) -> None:
        """Unloads an idle model that is marked for unloading, or else sets its keep-alive timer."""
        if timer := self._timers.pop(instance, None):
            timer.cancel()
        if instance.users or instance in self._unloading:
            return
        if instance.is_retired:
            self._unloading.add(instance)
            self._start(self._unload(instance))
        elif instance.keep_alive < math.inf:
            seconds = instance.last_used + instance.keep_alive - time.time()
            loop = asyncio.get_running_loop()
            self._timers[instance] = loop.call_later(seconds, self._expire, instance)

    def _expire(self, instance: Instance) -> None:
        if not instance.users:
            self._retire(instance)

    async def _unload(self, instance: Instance) -> None:
        await asyncio.to_thread(_free, instance)
        self.instances.remove(instance)
        self._unloading.remove(instance)
        self._changed.set()
        log.info("Unloaded %s.", instance.offer.names[0])

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts a task that outlives the request that caused it."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)


def _free(instance: Instance) -> None:
    instance.close()
    del instance.model
    gc.collect()
    machine.release_free_memory()
