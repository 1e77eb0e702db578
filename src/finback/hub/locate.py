"""From what the user typed to a checkpoint."""

import difflib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from finback.errors import FinbackError, InputError
from finback.files.documents import read_object
from finback.formats import safetensors
from finback.formats.base import Checkpoint, Selection
from finback.formats.registry import FORMATS, is_whole, read_checkpoint
from finback.formats.source import Folder, Subfolder, fetch_optional
from finback.hub import dummy
from finback.hub.catalog import CATALOG, Entry
from finback.hub.repo import HubId, HubRepo
from finback.options import ModelOptions

_SUFFIXES = {each.suffix for each in FORMATS.values()}


def open_checkpoint(
    model: str | os.PathLike[str],
    options: ModelOptions | None = None,
    *,
    format: str | None = None,
    refresh: bool = False,
) -> Checkpoint:
    """The Hub is asked only if the cache falls short, or to refresh. `format` is the one to take
    of several."""
    options = options or ModelOptions()
    entry = CATALOG.get(model.lower()) if isinstance(model, str) else None
    if entry and options.load_format == "dummy":
        return replace(dummy.dummy_checkpoint(entry), location=str(model))
    place, overlay = resolve(model), getattr(options, "genai_overlay", None)
    selection = Selection("", options.device, options.precision, format, overlay)
    if isinstance(place, HubId):
        selection = replace(selection, within=place.subfolder)
        checkpoint = _open_from_hub(place, options.revision, selection, refresh=refresh)
    elif options.revision:
        raise InputError(f"{place} is a folder, which has no revisions. Drop --revision.")
    else:
        checkpoint = _open_local(place, selection)
    checkpoint = replace(checkpoint, location=place if isinstance(place, Path) else str(model))
    return dummy.with_random_weights(checkpoint) if options.load_format == "dummy" else checkpoint


def open_config(model: str | os.PathLike[str], options: ModelOptions) -> Checkpoint:
    """A model's shapes alone, with random weights. `model` may also be a config.json."""
    if isinstance(model, str) and (entry := CATALOG.get(model.lower())) and not options.revision:
        return replace(dummy.dummy_checkpoint(entry), name=entry.repo)
    is_config = os.fspath(model).endswith(".json") and Path(model).is_file()
    place = Path(model) if is_config else resolve(model)
    if isinstance(place, HubId):
        root = place.cached(options.revision) or HubRepo(place, options.revision)
        file = fetch_optional(Subfolder(root, place.subfolder), "config.json")
    else:
        file = place if is_config else fetch_optional(Folder(place), "config.json")
    if file is None:
        raise InputError(f"{model} has no config.json, which a plan is made from.")
    checkpoint = dummy.dummy_checkpoint(Entry(str(file), read_object(file)))
    return replace(checkpoint, name=os.fspath(model))


def resolve(model: str | os.PathLike[str]) -> HubId | Path:
    """A short name, else a folder that exists, else a Hub id."""
    if isinstance(model, str) and model.lower() in CATALOG:
        return HubId(CATALOG[model.lower()].repo)
    text = os.fspath(model)
    path = Path(text).expanduser()
    if text and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return path.resolve()
    if path.suffix in _SUFFIXES and os.path.isfile(path):  # noqa: PTH113
        return path.parent.resolve() / path.name
    safetensors.refuse_other_format(text)
    if os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{text} is a file. Pass the model's folder, {path.absolute().parent}.")
    if isinstance(model, str) and (hub_id := HubId.parse(text)):
        return hub_id
    close = difflib.get_close_matches(text.lower(), CATALOG, n=1)
    advice = f"Did you mean {close[0]}?" if close else "`finback models list` shows the names."
    raise InputError(f"{text!r} is not a short name, a folder or a Hub id. {advice}")


def _open_local(path: Path, selection: Selection) -> Checkpoint:
    root = path if path.is_dir() else path.parent
    # Exports keep their graphs in onnx/, and the tokenizer above it.
    if not (root / "tokenizer.json").exists() and (root.parent / "tokenizer.json").exists():
        root = root.parent if any(root.glob("*.onnx")) else root
    within = "/".join(path.relative_to(root).parts)
    return read_checkpoint(Folder(root), replace(selection, within=within))


def _open_from_hub(
    place: HubId, revision: str | None, selection: Selection, *, refresh: bool
) -> Checkpoint:
    cached = None if refresh else place.cached(revision)
    if cached and is_whole(cached, selection):
        with suppress(InputError):
            return read_checkpoint(cached, selection)
    try:
        repo = HubRepo(place, revision)
    except FinbackError:
        # What is here in another format says better why the Hub was needed.
        if not (cached and safetensors.FORMAT.is_whole(cached, selection)):
            raise
        return safetensors.FORMAT.read(cached, selection)
    return read_checkpoint(repo, selection)
