"""The threads that all of a process's models share."""

import threading
from weakref import WeakValueDictionary

from finback import _core


class Threads:
    """A thread pool and its lock. Engines take turns, holding the lock for one pass each."""

    def __init__(self, count: int) -> None:
        self.count, self.pool = count, _core.Pool(count)
        self._busy, self._next = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:  # so that the last holder cannot get back in before a waiter
            self._busy.acquire()

    def __exit__(self, *_: object) -> None:
        self._busy.release()


_shared: WeakValueDictionary[int, Threads] = WeakValueDictionary()


def shared_threads(count: int) -> Threads:
    return _shared.get(count) or _shared.setdefault(count, Threads(count))
