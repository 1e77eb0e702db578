"""The Source interface, through which a file format reads a local folder or a Hub repository."""

import itertools
import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Protocol

from finback.errors import InputError

_MAX_FOLDERS = 200


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def files(self) -> Collection[str]:
        """The relative path of every file, with forward slashes."""

    def fetch(self, names: Sequence[str], /) -> list[Path]:
        """Returns the local paths of these files, downloading them if necessary."""

    def place(self, name: str, /) -> Path:
        """Returns the local path that a file has, or will have once it is downloaded."""

    def peek(self, name: str, start: int, count: int, /) -> tuple[bytes, int]:
        """Reads part of a file without downloading all of it.

        Returns up to `count` bytes from the offset `start`, and the size of the whole file.
        """


def peek_file(path: Path, start: int, count: int) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count), path.stat().st_size
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def fetch_optional(source: Source, name: str) -> Path | None:
    return source.fetch([name])[0] if name in source.files else None


class Subfolder:
    def __init__(self, source: Source, path: str | PurePosixPath) -> None:
        self._source, self._prefix = (
            source,
            "".join(f"{part}/" for part in PurePosixPath(path).parts),
        )
        self.name = f"{source.name}/{self._prefix}".rstrip("/")
        inside = (name for name in source.files if name.startswith(self._prefix))
        self.files = {name.removeprefix(self._prefix) for name in inside}

    def fetch(self, names: Sequence[str]) -> list[Path]:
        return self._source.fetch([self._prefix + name for name in names])

    def place(self, name: str) -> Path:
        return self._source.place(self._prefix + name)

    def peek(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        return self._source.peek(self._prefix + name, start, count)


class Folder:
    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root = root.resolve()
        self.name = name or str(self.root)

    @cached_property
    def files(self) -> Collection[str]:
        # The walk is limited, in case the user named a huge folder that is no model at all.
        found: set[str] = set()
        for folder, inner, names in itertools.islice(os.walk(self.root), _MAX_FOLDERS):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            paths = (Path(folder, name) for name in names)
            found |= {path.relative_to(self.root).as_posix() for path in paths if path.is_file()}
        return found

    def fetch(self, names: Sequence[str]) -> list[Path]:
        return [self.place(name) for name in names]

    def peek(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        return peek_file(self.place(name), start, count)

    def place(self, name: str) -> Path:
        """Returns a file's path, refusing a link or a name that leads outside the folder."""
        path = self.root / name
        # A snapshot in the Hub's cache links to blobs that are kept further up in that cache.
        caches = [
            folder.parent.parent
            for folder in self.root.parents
            if folder.name == "snapshots" and folder.parent.name.startswith("models--")
        ]
        target = path.resolve()
        is_blob = path.is_symlink() and any(
            target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts
            for cache in caches
        )
        if not (target.is_relative_to(self.root) or is_blob):
            raise InputError(
                f"{path} leads outside the model's folder, to {target}. "
                "Put the file itself in the folder."
            )
        return path


class NamedFiles(Folder):
    """A source of only those files that the user named, which may be links to anywhere."""

    def __init__(self, root: Path, names: Sequence[str], name: str | None = None) -> None:
        super().__init__(root, name)
        self.files = {name for name in names if (root / name).is_file()}

    def place(self, name: str) -> Path:
        return self.root / name
