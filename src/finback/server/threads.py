"""Runs long work on daemon threads, so that a stopping server need not wait for it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAME = "finback-background"


def start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name=_NAME, daemon=True).start()


def in_background(work: Callable[[], T]) -> asyncio.Future[T]:
    future = Future[T]()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    start(run)
    return asyncio.wrap_future(future)


def any_running() -> bool:
    return any(thread.name == _NAME for thread in threading.enumerate())
