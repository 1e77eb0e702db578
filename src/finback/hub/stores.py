"""Lists the models on this machine: in the Hub's cache, Ollama's store and LM Studio's folder."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from finback.errors import InputError
from finback.formats.base import Checkpoint, Selection
from finback.formats.gguf import shards
from finback.formats.source import Folder, NamedFiles
from finback.hub import lm_studio
from finback.hub.formats import FORMATS, read_checkpoint
from finback.hub.ollama import OllamaModel
from finback.hub.repo import HubId


@dataclass(frozen=True)
class Stored:
    name: str  # the name that opens it
    store: str
    size: int  # bytes
    open: Callable[[], Checkpoint]  # never uses the network


def stored_models() -> Iterator[Stored]:
    for cache in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        place = HubId(cache.name.removeprefix("models--").replace("--", "/", 1))
        if folder := place.cached(None):
            yield from _gguf_models(folder, "Hub")
            if any(FORMATS[name].holds(folder, Selection()) for name in FORMATS.keys() - {"gguf"}):
                whole = partial(read_checkpoint, folder, Selection())
                yield Stored(place.repo, "Hub", place.downloaded_bytes(), whole)
    for model in OllamaModel.all():
        size = 0
        with suppress(InputError, OSError):  # the fault is reported when it is opened
            size = sum(blob.stat().st_size for _, blob in model.blobs())
        yield Stored(str(model), "Ollama", size, model.checkpoint)
    for repo, root in lm_studio.repositories().items():
        yield from _gguf_models(NamedFiles(root, list(Folder(root).files), repo), "LM Studio")


def _gguf_models(folder: Folder, store: str) -> Iterator[Stored]:
    for first in (models := shards.models_in(folder.files)):
        tag = shards.quantisation(first)
        if shards.matching(models, tag) != [first]:
            tag = first.rpartition("/")[2]
        here = (name for name in shards.shard_names(first) if name in folder.files)
        size = sum((folder.root / name).stat().st_size for name in here)
        yield Stored(
            f"{folder.name}:{tag}",
            store,
            size,
            partial(FORMATS["gguf"].read, folder, Selection(first)),
        )
