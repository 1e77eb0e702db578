"""Reserves address space that takes physical memory only where it is written."""

import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from finback import windows
from finback.errors import FinbackError
from finback.files.storage import format_size

# Without this, Linux refuses to fork once neighbouring caches, touched or not, together exceed its
# memory. Python names the flag from 3.13 on.
_NO_RESERVE: int = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_SMALL_BYTES = 1 << 20


def reserve(
    shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = False, grows: bool = False
) -> NDArray[Any]:
    """Returns an array of zeros that takes memory only where it is written.

    If it `grows`, only rows given to `commit` may be touched, and its start has no huge pages, so
    that it takes little memory while it is small.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    with _explained(size):
        if sys.platform == "win32":
            memory: Any = windows.reserve(size) if grows else mmap.mmap(-1, size)
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if huge_pages and sys.platform != "win32" and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError, ValueError):  # ValueError, if it is too small for huge pages
            memory.madvise(mmap.MADV_HUGEPAGE, _SMALL_BYTES if grows else 0)
    return np.frombuffer(memory, dtype).reshape(shape)


def commit(rows: NDArray[Any]) -> None:
    """Makes reserved rows usable on Windows. Other systems commit memory on first touch."""
    if sys.platform == "win32":
        with _explained(rows.nbytes):
            windows.commit(rows.ctypes.data, rows.nbytes)


@contextmanager
def _explained(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FinbackError(
            f"The system would not set aside {format_size(size)}: {error}. Lower "
            "--kv-cache-memory or --max-model-len, or raise this process's memory limit."
        ) from None
