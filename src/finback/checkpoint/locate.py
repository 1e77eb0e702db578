"""From what the user typed to a checkpoint."""

import difflib
import os
from pathlib import Path

from finback.checkpoint import dummy, huggingface
from finback.checkpoint.base import Checkpoint
from finback.checkpoint.catalog import CATALOG
from finback.checkpoint.hub import HubId, HubRepo
from finback.checkpoint.source import Folder, Source
from finback.errors import InputError


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    random_weights: bool = False,
    refresh: bool = False,
) -> Checkpoint:
    """Reads all but the weights. The Hub is asked only if the cache falls short, or to refresh."""
    entry = CATALOG.get(model.lower()) if isinstance(model, str) else None
    if entry and entry.config is None:
        raise InputError(
            f"{model} is the 671B model, whose architecture this version cannot run. "
            "`finback models list` shows the distills."
        )
    if entry and random_weights:
        return dummy.dummy_checkpoint(entry)
    checkpoint = huggingface.read_checkpoint(_source(resolve(model), revision, refresh))
    return dummy.with_random_weights(checkpoint) if random_weights else checkpoint


def resolve(model: str | os.PathLike[str]) -> HubId | Path:
    """A short name, else a folder that exists, else a Hub id."""
    if isinstance(model, str) and model.lower() in CATALOG:
        return HubId(CATALOG[model.lower()].repo)
    text = os.fspath(model)
    path = Path(text).expanduser()
    if text and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return path.resolve()
    huggingface.refuse_other_format(text)
    if os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{text} is a file. Pass the model's folder, {path.absolute().parent}.")
    if isinstance(model, str) and (hub_id := HubId.parse(text)):
        return hub_id
    close = difflib.get_close_matches(text.lower(), CATALOG, n=1)
    advice = f"Did you mean {close[0]}?" if close else "`finback models list` shows the names."
    raise InputError(f"{text!r} is not a short name, a folder or a Hub id. {advice}")


def _source(place: HubId | Path, revision: str | None, refresh: bool) -> Source:
    if isinstance(place, Path):
        if revision:
            raise InputError(f"{place} is a folder, which has no revisions. Drop --revision.")
        return Folder(place)
    cached = None if refresh else place.cached(revision)
    return cached if cached and huggingface.is_complete(cached) else HubRepo(place, revision)
