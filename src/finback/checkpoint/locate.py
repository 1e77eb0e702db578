"""From what the user typed to a checkpoint."""

import difflib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from finback import machine
from finback.checkpoint import dummy, huggingface
from finback.checkpoint.base import Checkpoint
from finback.checkpoint.catalog import CATALOG, Entry
from finback.checkpoint.fields import Fields
from finback.checkpoint.hub import HubId, HubRepo
from finback.checkpoint.onnx import variants
from finback.checkpoint.source import Folder, Source, Subfolder, fetch_optional
from finback.errors import FinbackError, InputError
from finback.params import LoadOptions, ModelOptions


def open_checkpoint(
    model: str | os.PathLike[str], options: ModelOptions | None = None, *, refresh: bool = False
) -> Checkpoint:
    """The Hub is asked only if the cache falls short, or to refresh."""
    options = options or ModelOptions()
    entry = CATALOG.get(model.lower()) if isinstance(model, str) else None
    if entry and options.load_format == "dummy":
        return dummy.dummy_checkpoint(entry)
    place = resolve(model)
    if isinstance(place, Path):
        checkpoint = _open_local(place, options)
    else:
        cached = None if refresh else _open_cached(place, options)
        checkpoint = cached or _open_remote(place, options, refresh=refresh)
    return dummy.with_random_weights(checkpoint) if options.load_format == "dummy" else checkpoint


def open_config(model: str | os.PathLike[str], options: ModelOptions) -> Checkpoint:
    """A model's shapes alone, with random weights. `model` may also be a config.json."""
    if isinstance(model, str) and (entry := CATALOG.get(model.lower())) and not options.revision:
        return replace(dummy.dummy_checkpoint(entry), name=entry.repo)
    is_config = os.fspath(model).endswith(".json") and Path(model).is_file()
    place = Path(model) if is_config else resolve(model)
    if isinstance(place, HubId):
        root = place.cached(options.revision) or HubRepo(place, options.revision)
        file = fetch_optional(Subfolder(root, PurePosixPath(place.subfolder)), "config.json")
    else:
        file = place if is_config else fetch_optional(Folder(place), "config.json")
    if file is None:
        raise InputError(f"{model} has no config.json, which a plan is made from.")
    fields = Fields.read(file)
    checkpoint = dummy.dummy_checkpoint(Entry(str(file), dict(fields.data)))
    return replace(checkpoint, name=os.fspath(model), floats=huggingface.float_type(fields))


def resolve(model: str | os.PathLike[str]) -> HubId | Path:
    """A short name, else a folder that exists, else a Hub id."""
    if isinstance(model, str) and model.lower() in CATALOG:
        return HubId(CATALOG[model.lower()].repo)
    text = os.fspath(model)
    path = Path(text).expanduser()
    if text and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return path.resolve()
    if path.suffix == ".onnx" and os.path.isfile(path):  # noqa: PTH113
        return path.parent.resolve() / path.name
    huggingface.refuse_other_format(text)
    if os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{text} is a file. Pass the model's folder, {path.absolute().parent}.")
    if isinstance(model, str) and (hub_id := HubId.parse(text)):
        return hub_id
    close = difflib.get_close_matches(text.lower(), CATALOG, n=1)
    advice = f"Did you mean {close[0]}?" if close else "`finback models list` shows the names."
    raise InputError(f"{text!r} is not a short name, a folder or a Hub id. {advice}")


def _open_local(path: Path, options: ModelOptions) -> Checkpoint:
    if options.revision:
        raise InputError(f"{path} is a folder, which has no revisions. Drop --revision.")
    root = path if path.is_dir() else path.parent
    # Exports keep their graphs in onnx/, and the tokenizer above it.
    if not (root / "tokenizer.json").exists() and (root.parent / "tokenizer.json").exists():
        root = root.parent if any(root.glob("*.onnx")) else root
    return _read(Folder(root), "/".join(path.relative_to(root).parts), options)


def _open_cached(place: HubId, options: ModelOptions) -> Checkpoint | None:
    if not wants_onnxruntime(options) and (here := _whole_in_cache(place, options.revision)):
        return huggingface.read_checkpoint(here)
    if (cached := place.cached(options.revision)) is None:
        return None
    found = variants.find_variants(cached.files, place.subfolder)
    # The cache knows nothing of variants that it lacks, so one of its own must plainly suit.
    if any(variant.suits(options.device, options.precision) for variant in found):
        with suppress(InputError):
            return _read(cached, place.subfolder, options)
    return None


def _open_remote(place: HubId, options: ModelOptions, *, refresh: bool) -> Checkpoint:
    try:
        repo = HubRepo(place, options.revision)
    except FinbackError:
        # It was asked only for an ONNX variant, and what is here says better why that is needed.
        if refresh or not (here := _whole_in_cache(place, options.revision)):
            raise
        return huggingface.read_checkpoint(here)
    return _read(repo, place.subfolder, options)


def _whole_in_cache(place: HubId, revision: str | None) -> Source | None:
    """The safetensors model, if none of its files is missing."""
    if (cached := place.cached(revision)) is None:
        return None
    here = Subfolder(cached, PurePosixPath(place.subfolder))
    return here if huggingface.is_complete(here) else None


def _read(source: Source, within: str, options: ModelOptions) -> Checkpoint:
    """Safetensors, unless there are only ONNX graphs or the options call for ONNX Runtime."""
    here, as_it_is = Subfolder(source, PurePosixPath(within)), wants_onnxruntime(options)
    found = variants.find_variants(source.files, within)
    if not found or (huggingface.has_weights(here) and not as_it_is):
        return huggingface.read_checkpoint(here)

    from finback.checkpoint.onnx.folder import read_folder

    chosen = variants.choose(found, source.name, options.device, options.precision)
    overlay = options.genai_overlay if isinstance(options, LoadOptions) else None
    return read_folder(source, chosen, lifting=not as_it_is, overlay=overlay)


def wants_onnxruntime(options: ModelOptions) -> bool:
    """Whether it was asked for, or the device is one that no other runner reaches here."""
    if not isinstance(options, LoadOptions):
        return False
    if options.runner:
        return options.runner == "onnxruntime"
    if options.device in ("cuda", "rocm"):
        return machine.gpu() != options.device
    return options.device not in ("auto", "cpu")
