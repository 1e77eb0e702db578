"""The packed copy: a model's weights, converted once and then mapped from disk.

It is only a cache. One that is stale, damaged or of another format version is made again.
"""

import hashlib
import logging
import math
import mmap
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from finback import progress, storage
from finback._core import PANEL
from finback.checkpoint.base import Weights, slabs
from finback.checkpoint.tensor_file import byte_header, read_header
from finback.errors import FinbackError, InputError
from finback.parallel import ordered_map
from finback.quant.encoding import Bytes
from finback.quant.quantize import convert, is_finite
from finback.runners.native.layout import Packed

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"

# A finished copy gets this modification time. Any other means that something wrote to the file
# or copied it, and only then is its checksum worth reading it all.
_SEALED = 1_700_000_000
_CHECKSUM_BYTES = 4
_ADVICE = "Free some space, or set FINBACK_HOME to another folder."


@dataclass(frozen=True)
class PackedCopy:
    path: Path
    model: str
    variant: str


def folder() -> Path:
    return storage.home() / "packed"


def list_copies() -> list[PackedCopy]:
    copies = []
    for path in sorted(folder().glob("*.safetensors")):
        with suppress(InputError, KeyError):
            metadata = read_header(path)[1]
            copies.append(PackedCopy(path, metadata["model"], metadata["variant"]))
    return copies


def files_of(model: str) -> list[Path]:
    """All that was written for a model, damaged and unfinished copies too."""
    return sorted(folder().glob(f"*{_stem(model)}.*"))


def open_packed(
    model: str, variant: str, weights: Weights, contents: Sequence[Packed], threads: int
) -> dict[Packed, Bytes]:
    path = folder() / f"{_stem(model)}.{variant}.safetensors"
    shapes = {packed.key: packed.shape for packed in contents}
    metadata = {"format": "finback-packed", "version": FORMAT_VERSION, "model": model}
    metadata |= {"variant": variant, "source": weights.fingerprint}
    header = byte_header(shapes | {"crc32": (_CHECKSUM_BYTES,)}, metadata)
    size = len(header) + sum(map(math.prod, shapes.values())) + _CHECKSUM_BYTES

    try:
        if not _is_sound(path, header, size):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _lock(path):
                if not _is_sound(path, header, size):
                    title = f"Packing {Path(model).name} as {variant}"
                    _write(path, header, size, _convert(weights, contents, threads), title)
        return _map(path, len(header), contents)
    except OSError as error:
        raise FinbackError(f"The packed copy could not be made: {error}. {_ADVICE}") from error


def _stem(model: str) -> str:
    digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:10]
    return re.sub(r"[^A-Za-z0-9.]+", "-", Path(model).name)[:60].strip("-.") + f"-{digest}"


def _lock(path: Path) -> FileLock:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
        lock.release()
    except Timeout:
        log.info("Waiting for another process to pack this model.")
    return lock


def _is_sound(path: Path, header: bytes, size: int) -> bool:
    if not path.is_file() or path.stat().st_size != size:
        return False
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            return False
        if path.stat().st_mtime == _SEALED:
            return True
        checksum = 0
        while left := size - _CHECKSUM_BYTES - file.tell():
            checksum = zlib.crc32(file.read(min(left, 1 << 22)), checksum)
        if file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
            return False
    with suppress(OSError):
        os.utime(path, (_SEALED, _SEALED))
    return True


def _convert(weights: Weights, contents: Sequence[Packed], threads: int) -> Iterator[Bytes]:
    def pack(job: tuple[Packed, int, int]) -> Bytes:
        packed, start, stop = job
        param = packed.param
        rows = convert(weights[param.name].rows(start, stop), param.encoding)
        if not is_finite(rows):
            raise InputError(
                f"{param.name} holds values that are not finite, or too large for "
                f"{param.encoding}. Try -p fp32; if that fails too, the checkpoint is damaged."
            )
        return packed.pack(rows)

    jobs = ((packed, *rows) for packed in contents for rows in slabs(packed.param.shape, PANEL))
    return ordered_map(pack, jobs, threads)


def _write(path: Path, header: bytes, size: int, parts: Iterator[Bytes], title: str) -> None:
    for old in (path, storage.partial_path(path)):
        old.unlink(missing_ok=True)
    storage.require_space(path.parent, size, _ADVICE)
    with progress.track(title, size) as advance, storage.write_whole(path) as file:
        advance(file.write(header) + _CHECKSUM_BYTES)
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part.data, checksum)
            advance(file.write(part.data))
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
    os.utime(path, (_SEALED, _SEALED))


def _map(path: Path, start: int, contents: Sequence[Packed]) -> dict[Packed, Bytes]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        # Tables are touched by row, and read-ahead would make all of them resident.
        streamed = start + sum(math.prod(p.shape) for p in contents if p.order != "table")
        streamed -= streamed % mmap.PAGESIZE
        with suppress(OSError):
            mapping.madvise(mmap.MADV_RANDOM, streamed)
            mapping.madvise(getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL), 0, streamed)
    arrays = {}
    for packed in contents:
        size = math.prod(packed.shape)
        arrays[packed] = np.frombuffer(mapping, np.uint8, size, start).reshape(packed.shape)
        start += size
    return arrays
