"""Address space that becomes memory only where it is written."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from finback.errors import FinbackError
from finback.storage import format_size

# Without this, Linux refuses to fork once neighbouring caches, touched or not, together exceed its
# memory. Python names the flag from 3.13 on.
_NO_RESERVE: int = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = False) -> NDArray[Any]:
    """An array of zeros."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size)
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise FinbackError(
            f"The system would not set aside {format_size(size)}: {error}. Lower "
            "--kv-cache-memory or --max-model-len, or raise this process's memory limit."
        ) from None
    if huge_pages and sys.platform != "win32" and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
