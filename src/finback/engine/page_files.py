"""Pages of the KV cache on disk: one file each, which only this user can read.

A file is its page's bytes, and then a CRC-32 of its name and those. One that is cut short or
damaged fails that check, and is computed again.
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
_KEPT_SHARE = 0.9  # of the limit, after making room


class PageFiles:
    def __init__(self, parent: Path, limit: int) -> None:
        self._folder, self._limit = _private_folder(parent), limit
        self._jobs: queue.Queue[tuple[str, int, bytes | None] | None] = queue.Queue(_BACKLOG)
        self._warned = False
        self._writer = threading.Thread(target=self._work, name="finback-prompts", daemon=True)
        self._writer.start()

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def read(self, name: str, size: int) -> memoryview | None:
        with suppress(OSError):
            with (self._folder / name).open("rb") as file:
                data = memoryview(file.read(size + 5))
            if data[size:] == _checksum(name, data[:size]):
                return data[:size]
            (self._folder / name).unlink()
        return None

    def keep(self, name: str, number: int, data: bytes | None) -> None:
        """Writes a prompt's page in the background or, with no data, notes that it was used."""
        self._jobs.put((name, number, data))

    def close(self) -> None:
        self._jobs.put(None)
        self._writer.join()

    def _work(self) -> None:
        room, now = 0, time.time()
        while job := self._jobs.get():
            name, number, data = job
            if number == 0:  # other processes may have written since the last prompt
                room, now = 0, time.time()
            try:
                if data is not None:
                    if room < len(data) + 4:
                        room = self._make_room(len(data), now - (number + 1) / 1000)
                    if (room := room - len(data) - 4) >= 0:
                        self._write(name, data)
                # A page is of no use without those before it, so the later ones count as older.
                with suppress(FileNotFoundError):
                    os.utime(self._folder / name, (now, now - number / 1000))
            except OSError as error:
                if not self._warned:
                    log.warning("Prompts cannot be kept in %s: %s.", self._folder, error.strerror)
                self._warned = True

    def _write(self, name: str, data: bytes) -> None:
        partial = self._folder / f"{name}.{os.getpid()}"
        partial.touch(0o600)
        with partial.open("wb") as file:
            file.writelines([data, _checksum(name, data)])
        partial.replace(self._folder / name)

    def _make_room(self, needed: int, before: float) -> int:
        """Returns the bytes that are free. No file goes for a page that would count as older."""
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


def _private_folder(parent: Path) -> Path:
    """One of its own, so that nothing else is ever removed."""
    folder = parent / "finback-prompts"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.is_symlink() or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
            raise InputError(f"{folder} is a link, or another user's. Give another --prompt-cache.")
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be made: {error.strerror}. Give another --prompt-cache."
        ) from None
    return folder
