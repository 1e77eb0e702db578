"""Cache files derived from a model's weights, such as its packed copy and its imatrix.

A file that is stale, damaged or of another format version is simply made again.
"""

import hashlib
import logging
import math
import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from finback import progress
from finback.errors import FinbackError, InputError
from finback.files import storage
from finback.formats.base import Shapes
from finback.formats.tensor_file import byte_header, read_header
from finback.quant.encoding import Bytes

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"

# A finished file is given this modification time. Any other time means that something wrote to it
# or copied it, and only then is the whole file read to verify its checksum.
_SEALED = 1_700_000_000
_CHECKSUM_BYTES = 4
_HUGE_PAGE = 2 << 20
_ADVICE = "Free some space, or set FINBACK_HOME to another folder."


@dataclass(frozen=True)
class CacheFile:
    """A safetensors file of uint8 tensors, the last of which is the CRC-32 of the others."""

    model: str
    variant: str

    @property
    def path(self) -> Path:
        return _folder() / f"{_stem(self.model)}.{self.variant}.safetensors"

    def ensure(
        self, source: str, shapes: Shapes, make: Callable[[], Iterable[Bytes]], verb: str
    ) -> Path:
        """Writes the cache file unless a valid copy exists, and returns its path.

        `make` yields the tensors' bytes. `source` is the fingerprint of the inputs, and `verb`
        titles the progress bar.
        """
        metadata = {"format": "finback-packed", "version": FORMAT_VERSION, "source": source}
        texts = {key: _as_unicode(text) for key, text in (metadata | vars(self)).items()}
        header = byte_header({**shapes, "crc32": (_CHECKSUM_BYTES,)}, texts)
        size = len(header) + sum(map(math.prod, shapes.values())) + _CHECKSUM_BYTES
        try:
            if not self._is_sound(header, size):
                with self._lock():
                    if not self._is_sound(header, size):
                        self._write(header, size, make, verb)
        except OSError as error:
            raise FinbackError(f"{self.path} could not be made: {error}. {_ADVICE}") from error
        return self.path

    def _lock(self) -> FileLock:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
            lock.release()
        except Timeout:
            log.info("Waiting for another process that is preparing this model.")
        return lock

    def _is_sound(self, header: bytes, size: int) -> bool:
        if not self.path.is_file() or self.path.stat().st_size != size:
            return False
        with self.path.open("rb") as file:
            if file.read(len(header)) != header:
                return False
            if self.path.stat().st_mtime == _SEALED:
                return True
            checksum = 0
            while left := size - _CHECKSUM_BYTES - file.tell():
                checksum = zlib.crc32(file.read(min(left, 1 << 22)), checksum)
            if file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
                return False
        with suppress(OSError):
            os.utime(self.path, (_SEALED, _SEALED))
        return True

    def _write(
        self, header: bytes, size: int, make: Callable[[], Iterable[Bytes]], verb: str
    ) -> None:
        for old in (self.path, storage.partial_path(self.path)):
            old.unlink(missing_ok=True)
        storage.require_space(self.path.parent, size, _ADVICE)
        parts = make()  # before the progress bar starts, as it may show its own
        title = f"{verb} {Path(self.model).name} as {self.variant}"
        with progress.track(title, size) as advance, storage.write_whole(self.path) as file:
            for piece in _in_huge_pages(chain([header], _with_checksum(parts))):
                advance(file.write(piece))
        os.utime(self.path, (_SEALED, _SEALED))


def _with_checksum(parts: Iterable[Bytes]) -> Iterator[bytes | memoryview]:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
        yield part.ravel().data
    yield checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _in_huge_pages(parts: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """Regroups a stream of bytes into writes of one huge page (2 MiB) each.

    Linux caches a file in pieces as large as its writes, and a model that it can map with huge
    pages decodes about 5% faster.
    """
    page, filled = memoryview(mmap.mmap(-1, _HUGE_PAGE)), 0
    for part in parts:
        rest = memoryview(part).cast("B")
        while size := min(len(rest), _HUGE_PAGE - filled):
            page[filled : filled + size], rest = rest[:size], rest[size:]
            if not (filled := (filled + size) % _HUGE_PAGE):
                yield page
    yield page[:filled]


def list_files() -> list[CacheFile]:
    found = []
    for path in sorted(_folder().glob("*.safetensors")):
        with suppress(InputError, KeyError):
            metadata = read_header(path)[1]
            found.append(CacheFile(metadata["model"], metadata["variant"]))
    return [file for file in dict.fromkeys(found) if file.path.exists()]


def paths_of(model: str) -> list[Path]:
    """Lists the cache files of a model, its subfolders and its adapters, even unfinished ones."""
    models = {model, *(f.model for f in list_files() if f.model.startswith(f"{model}/"))}
    return sorted(path for each in models for path in _folder().glob(f"*{_stem(each)}.*"))


def _folder() -> Path:
    return storage.home() / "packed"


def _as_unicode(name: str) -> str:
    """Replaces the lone surrogates that stand for undecodable bytes in a path."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def _stem(model: str) -> str:
    digest = hashlib.sha256(_as_unicode(model).encode()).hexdigest()[:10]
    return re.sub(r"[^A-Za-z0-9.]+", "-", Path(model).name)[:60].strip("-.") + f"-{digest}"
