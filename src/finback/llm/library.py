"""The models on this machine: listing, fetching and removing them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from finback.checkpoint import cache, dummy
from finback.checkpoint.catalog import CATALOG
from finback.checkpoint.config import ModelConfig
from finback.checkpoint.hub import HubId
from finback.checkpoint.locate import open_checkpoint, resolve
from finback.errors import InputError
from finback.llm.sizing import Sizer
from finback.models.family import build_graph
from finback.models.precision import Recipe
from finback.params import LoadOptions, ModelOptions


@dataclass
class Holding:
    source: str
    short_name: str | None = None
    memory: int | None = None  # bytes that it needs in int4
    downloaded: int = 0
    packed: dict[str, int] = field(default_factory=dict)  # bytes, by variant


def list_models() -> list[Holding]:
    """Every short name, and every other model that has a packed copy."""
    found: dict[str, Holding] = {}
    needs: dict[ModelConfig, int] = {}  # the 671B's graph is slow to build, and has two names
    for name, entry in CATALOG.items():
        checkpoint = dummy.dummy_checkpoint(entry)
        if checkpoint.config not in needs:
            size = Sizer(checkpoint, LoadOptions()).sized(Recipe()).size
            needs[checkpoint.config] = replace(size, mapped=False).least_memory
        found[entry.repo] = Holding(entry.repo, name, needs[checkpoint.config])
    for copy in cache.list_files():
        holding = found.setdefault(copy.model, Holding(copy.model))
        holding.packed[copy.variant] = copy.path.stat().st_size
    for holding in found.values():
        if hub_id := HubId.parse(holding.source):
            holding.downloaded = hub_id.downloaded_bytes()
    return list(found.values())


def pull_model(model: str, revision: str | None) -> str:
    checkpoint = open_checkpoint(model, ModelOptions(revision=revision), refresh=True)
    if not checkpoint.onnx:  # whose files have come already
        checkpoint.weights(build_graph(checkpoint.config).shapes)
    return checkpoint.name


def remove_model(model: str, *, packed_only: bool) -> int:
    """Returns the bytes freed."""
    try:
        place = resolve(model)
    except InputError:  # a folder may be gone and still have its copies
        place = Path(model).expanduser().resolve()
    files = cache.paths_of(str(place)) + cache.paths_of(str(place) + dummy.SUFFIX)
    download = place if isinstance(place, HubId) and not packed_only else None
    if not (files or (download and download.is_downloaded)):
        raise InputError(f"Nothing of {model} is stored here. `finback models list` shows what is.")
    freed = sum(file.stat().st_size for file in files)
    for file in files:
        file.unlink()
    freed += download.remove_download() if download else 0
    return freed
