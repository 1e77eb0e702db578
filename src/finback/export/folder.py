"""Publishes a build's folder atomically, replacing nothing but an earlier build."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from finback.errors import FinbackError, InputError
from finback.files import storage
from finback.files.documents import Document

MANIFEST = "finback.json"
FORMAT, VERSION = "finback-build", 1

_STAGING = ".finback-partial"


class _Manifest(Document):
    format: str
    files: list[str]


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    with storage.write_whole(path) as file:
        file.write(storage.json_line(document, indent))


def check_replaceable(folder: Path) -> list[Path]:
    """Checks that `folder` holds nothing but an earlier build, and returns that build's files."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a new or an empty folder.")
    ours: list[Any] = []
    with suppress(InputError, OSError):
        if (manifest := _Manifest.read(folder / MANIFEST)).format == FORMAT:
            ours = [*manifest.files, MANIFEST]
    found = [path for path in sorted(folder.iterdir()) if not path.name.startswith(_STAGING)]
    if foreign := [path.name for path in found if path.name not in ours or not path.is_file()]:
        raise InputError(
            f"{folder} holds {foreign[0]}, which no build wrote, so it is left alone. "
            "Give -o a new or an empty folder."
        )
    return found


@contextmanager
def staged(folder: Path, size: int, manifest: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a hidden staging folder, and moves its files to `folder` if no error occurs."""
    # A mount point or the working directory cannot be swapped for another folder.
    fixed = folder.is_dir() and (
        os.path.ismount(folder) or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)
    )
    staging = folder / _STAGING if fixed else folder.with_name(f"{_STAGING}-{folder.name}")
    busy = FinbackError(f"Another build is writing {folder}. Wait for it to end.")
    try:
        staging.parent.mkdir(parents=True, exist_ok=True)
        with storage.sole_writer(staging, busy):
            try:
                shutil.rmtree(staging, ignore_errors=True)  # left over from a killed build
                storage.require_space(staging.parent, size, "Free some, or give -o another folder.")
                staging.mkdir()
                yield staging
                files = sorted(path.name for path in staging.iterdir())
                identity = {"format": FORMAT, "version": VERSION, "files": files}
                write_json(staging / MANIFEST, {**identity, **manifest})
                _publish(staging, folder, fixed)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise FinbackError(
            f"{folder} could not be written: {error}. Nothing is left of it."
        ) from error


def _publish(staging: Path, folder: Path, fixed: bool) -> None:
    """Moves a finished build from `staging` into `folder`, replacing any earlier build.

    No config or graph ever appears there without its data.
    """
    for path in sorted(check_replaceable(folder), key=_rank, reverse=True):
        path.unlink()
    if fixed:
        for path in sorted(staging.iterdir(), key=_rank):
            path.replace(folder / path.name)
        return
    if folder.exists():
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        folder.rmdir()
    staging.rename(folder)


def _rank(path: Path) -> tuple[bool, bool, bool]:
    return path.name == "genai_config.json", path.suffix == ".onnx", path.name != MANIFEST
