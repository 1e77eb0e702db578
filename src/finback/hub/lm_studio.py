"""Finds the models in LM Studio's folder, PUBLISHER/REPO/*.gguf, without ever writing to it."""

from pathlib import Path

from finback.files.documents import read_object
from finback.files.text import read_text
from finback.formats.gguf import shards
from finback.formats.source import Folder


def repositories() -> dict[str, Path]:
    """Returns the folder of each of LM Studio's repositories, by its Hub id."""
    folders = sorted(path for path in _models_folder().glob("*/*") if path.is_dir())
    return {"/".join(folder.parts[-2:]): folder for folder in folders}


def find(repo: str, tag: str) -> Path | None:
    """Returns LM Studio's file for a repository and a quantisation, if it has one."""
    for name, folder in repositories().items():
        if name.lower() == repo.lower():
            models = shards.models_in(Folder(folder).files)
            found = shards.matching(models, tag) if tag else models
            return folder / found[0] if found and (tag or len(found) == 1) else None
    return None


def _models_folder() -> Path:
    pointer, older = Path.home() / ".lmstudio-home-pointer", Path.home() / ".cache/lm-studio"
    if pointer.is_file():
        home = Path(read_text(pointer).strip())
    else:
        home = older if older.is_dir() else Path.home() / ".lmstudio"
    settings = home / "settings.json"
    moved = read_object(settings if settings.is_file() else None).get("downloadsFolder")
    return Path(moved) if moved and isinstance(moved, str) else home / "models"
