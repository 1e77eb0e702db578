"""Opens a draft head by its name, and keeps the heads that `finback train-head` has made."""

import os
import re
from pathlib import Path

from finback.errors import InputError
from finback.files import storage
from finback.files.documents import read_object
from finback.formats import safetensors
from finback.formats.base import Selection, fingerprint
from finback.formats.gguf.model import GgufModel
from finback.formats.source import NamedFiles, Source, fetch_optional
from finback.formats.tensor_file import read_header
from finback.hub.catalog import CATALOG
from finback.hub.locate import resolve, source_of
from finback.hub.repo import HubId, HubRepo
from finback.models.heads import eagle3
from finback.models.heads.base import OpenHead
from finback.models.heads.eagle3 import Eagle3
from finback.models.heads.trained import HeadFile, shape_of
from finback.models.llama import Llama


def open_head(name: str, model: Llama) -> HeadFile | OpenHead | None:
    """Opens a trained head's file or an EAGLE-3 head. Returns None if `name` is a whole model."""
    if name.lower() in CATALOG:
        return None
    if (path := Path(name).expanduser()).suffix.lower() == ".safetensors":
        if not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a long name
            raise InputError(f"There is no file {name}. Check the path.")
        return HeadFile(path)
    place = resolve(name)
    if source := source_of(place, None):
        return _eagle3_in(source, place, model)
    if isinstance(place, Path):
        file = GgufModel(NamedFiles(place.parent, [place.name]), Selection(place.name))
    elif isinstance(place, HubId) and "eagle3" in str(place).lower():
        file = GgufModel(HubRepo(place, None), Selection(place.subfolder, tag=place.tag))
    else:
        return None
    if file.architecture != eagle3.GGUF_ARCHITECTURE:
        return None
    source_files = fingerprint(file.open())
    return Eagle3.from_gguf(file).open(model, source_files)


def stored_path(model: str, config: Llama, digest: str) -> Path:
    """Returns the path at which a model's trained draft head is stored.

    The path includes the model's name, so models with the same digest get separate files.
    """
    name = re.sub(r"[^A-Za-z0-9.]+", "-", Path(model).name)[:60].strip("-.")
    return _folder() / f"{name}-{digest}-{_shape_tag(config)}.safetensors"


def stored_paths(config: Llama, digest: str = "*") -> list[Path]:
    """Returns the trained heads for models of this shape and digest, newest first."""
    paths = _folder().glob(f"*-{digest}-{_shape_tag(config)}.safetensors")
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


def _eagle3_in(source: Source, place: object, model: Llama) -> OpenHead | None:
    path = fetch_optional(source, "config.json")
    if not eagle3.is_eagle3(config := read_object(path)):
        return None
    if isinstance(place, HubId) and not safetensors.holds(source, Selection()):
        source = source_of(place, None, refresh=True) or source  # only its config was cached
    if not (names := sorted(name for name in source.files if name.endswith(".safetensors"))):
        for name in sorted(source.files):
            safetensors.refuse_pickle(f"{source.name}/{name}")
        raise InputError(f"{source.name} has an EAGLE-3 config, but no safetensors file.")
    paths = source.fetch([name for name in names if "/" not in name])
    stored = {name: each for path in paths for name, each in read_header(path)[0].items()}
    return Eagle3.from_safetensors(source.name, config, stored).open(model, fingerprint(paths))


def _shape_tag(config: Llama) -> str:
    return "x".join(map(str, shape_of(config)))


def _folder() -> Path:
    return storage.home() / "heads"
