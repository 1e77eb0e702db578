"""The prompt cache's folder, with one file for each page. Only its owner can read it.

A file holds a page's bytes and then a CRC-32 of its name and those bytes. A file that is cut short
or damaged fails that check, so its page is computed and written again.
"""

import logging
import os
import queue
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

from finback.errors import InputError

log = logging.getLogger(__name__)

_BACKLOG = 64  # pages that may wait to be written
_KEPT_SHARE = 0.9  # of the size limit, which eviction frees down to


class PageFiles:
    def __init__(self, parent: Path, limit: int) -> None:
        # A subfolder, so that eviction never removes a file of the user's.
        self._folder, self._limit = parent / "finback-prompts", limit
        try:
            self._make_folder()
            for partial in self._folder.glob("*.*"):  # left by a process that was killed
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"{self._folder} cannot be made: {error.strerror}. Give another --prompt-cache."
            ) from None
        self._jobs: queue.Queue[tuple[str, int, bytes | None] | None] = queue.Queue(_BACKLOG)
        self._writer = threading.Thread(target=self._work, name="finback-prompts", daemon=True)
        self._writer.start()

    def has(self, name: str) -> bool:
        return os.path.exists(self._folder / name)  # noqa: PTH110 (Path.exists may raise)

    def read(self, name: str, size: int) -> memoryview | None:
        with suppress(OSError), (self._folder / name).open("rb") as file:
            data = memoryview(file.read(size + 5))
            if data[size:] == _checksum(name, data[:size]):
                return data[:size]
        return None

    def keep(self, name: str, index: int, data: bytes | None) -> None:
        """Queues a write of one page's file, where `index` is the page's place in its prompt.

        If `data` is None, the existing file is only marked as recently used.
        """
        self._jobs.put((name, index, data))

    def close(self) -> None:
        self._jobs.put(None)
        self._writer.join()

    def _work(self) -> None:
        room, now, warned = 0, time.time(), False
        while job := self._jobs.get():
            name, index, data = job
            if index == 0:  # other processes may have written since the last prompt
                room, now = 0, time.time()
            try:
                with suppress(FileNotFoundError):  # anyone may delete a cache's files at any time
                    if data is not None:
                        self._make_folder()
                        if room < len(data) + 4:
                            room = self._evict(len(data), now - (index + 1) / 1000)
                        if (room := room - len(data) - 4) >= 0:
                            self._write(name, data)
                    # A page is useless without those before it, so later pages count as older.
                    os.utime(self._folder / name, (now, now - index / 1000))
            except OSError as error:
                if not warned:
                    log.warning("Prompts cannot be kept in %s: %s.", self._folder, error.strerror)
                warned = True

    def _make_folder(self) -> None:
        folder = self._folder
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.is_symlink() or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
            raise PermissionError(0, "it is a link, or another user's")
        folder.chmod(0o700)

    def _write(self, name: str, data: bytes) -> None:
        partial = self._folder / f"{name}.{os.getpid()}"
        try:
            partial.touch(0o600)
            partial.write_bytes(data + _checksum(name, data))
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def _evict(self, needed: int, before: float) -> int:
        """Makes room by deleting files last used before a time. Returns the bytes that are free."""
        files = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in files)
        for changed, size, path in sorted(files) if used + needed > self._limit else ():
            if used + needed <= self._limit * _KEPT_SHARE or changed >= before:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return self._limit - used


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4, "little")
