"""Runs a stream of jobs on threads, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_THREADS = 16  # a disk keeps up with no more, and each holds a slab


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int
) -> Iterator[Result]:
    """Works like `Executor.map`, but runs only a few jobs ahead of the reader."""
    threads = min(threads, _MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for job in jobs:
            pending.append(executor.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
