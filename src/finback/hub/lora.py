"""Finds a LoRA adapter, and merges it into a checkpoint's weights as they are read.

The adapter's tensors pass through the same family hooks as a checkpoint's, which gives them the
graph's names and row order. So a PEFT adapter fits a GGUF model, and a GGUF adapter safetensors.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from finback.errors import InputError
from finback.formats import lora
from finback.formats.base import Checkpoint, Selection, Shapes, Weight, Weights, fingerprint
from finback.formats.gguf import model as gguf
from finback.formats.gguf import shards
from finback.formats.lora import Adapter
from finback.formats.source import Folder, NamedFiles, Source, Subfolder
from finback.hub.repo import HubId, HubRepo
from finback.models.base import Config
from finback.models.llama import EMBEDDING
from finback.models.registry import read_config
from finback.options import ModelOptions
from finback.quant.encoding import FP32, Encoding, Floats, to_floats
from finback.quant.integer import INT8

_TABLE, _HEAD = f"{EMBEDDING}.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Merged:
    """A matrix plus its low-rank update. DoRA then rescales each row to its trained magnitude."""

    base: Weight
    update: Weight
    magnitudes: Weight | None
    encoding: Encoding = FP32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def rows(self, start: int, stop: int) -> Floats:
        rows = to_floats(self.base.rows(start, stop)) + to_floats(self.update.rows(start, stop))
        if self.magnitudes:
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            rows *= to_floats(self.magnitudes.rows(start, stop)) / norms
        return rows


def with_lora(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """Merges in the adapter that the `lora` option names, if it is set."""
    if options.lora is None:
        return checkpoint
    return with_adapter(checkpoint, _open_adapter(os.fspath(options.lora)))


def _open_adapter(name: str) -> Adapter:
    """Reads a LoRA adapter from a GGUF file, PEFT's folder or a file in it, or the Hub."""
    path = Path(name).expanduser()
    if os.path.isfile(path) and shards.is_gguf_file(path):  # noqa: PTH113 - Path's raises on a long name
        return _read_adapter(NamedFiles(path.parent, [path.name]), Selection(path.name))
    if name and os.path.exists(path):  # noqa: PTH110
        if path.is_file() and path.name not in (lora.PEFT_CONFIG, lora.PEFT_WEIGHTS):
            raise InputError(f"{name} is not a GGUF file. Give --lora the adapter's PEFT folder.")
        return _read_adapter(Folder(path if path.is_dir() else path.parent), Selection())
    if not (place := HubId.parse(name)):
        raise InputError(f"--lora {name!r:.200} is not a folder, a file or a Hub id. Check it.")
    selection = Selection(place.subfolder, tag=place.tag)
    if cached := place.cached(None):
        with suppress(InputError):
            return _read_adapter(cached, selection)
    return _read_adapter(HubRepo(place, None), selection)


def _read_adapter(source: Source, selection: Selection) -> Adapter:
    folder = Subfolder(source, selection.within)
    if (selection.tag or lora.PEFT_WEIGHTS not in folder.files) and (
        selection.within in source.files or gguf.holds(source, selection)
    ):
        return lora.read_gguf(gguf.GgufModel(source, selection))
    return lora.read_peft(folder)


def with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Returns the checkpoint with the adapter merged in, after checking that their shapes agree."""
    if base.format == "onnx":
        raise InputError(
            f"{base.name} is ONNX, which cannot take a LoRA adapter. Give --lora to `finback "
            "build` or `finback run` with the model's safetensors."
        )
    untied = replace(base, config={**base.config, "tie_word_embeddings": False})
    config = read_config(untied)
    updates, replacements, magnitudes = _translate(adapter, config, base.name)
    changed = updates.keys() | replacements.keys()
    # PEFT adapts a tied embedding and output layer separately, so they must stop being tied.
    unties = bool(changed & {_TABLE, _HEAD}) and _HEAD not in read_config(base).graph().shapes

    def is_stale(name: str) -> bool:
        """Whether a tensor is a separately stored half of a matrix that the adapter changes.

        An example is kv_b_proj.weight:keys.
        """
        return ":" in name and name.partition(":")[0] in changed

    def open_weights(wanted: Shapes) -> Weights:
        weights = base.open_weights(wanted)
        tensors = {name: w for name, w in weights.tensors.items() if not is_stale(name)}
        if unties and _TABLE in tensors:
            tensors[_HEAD] = tensors[_TABLE]
        tensors |= replacements
        for name in updates.keys() & tensors.keys():
            tensors[name] = _Merged(tensors[name], updates[name], magnitudes.get(name))
        merged = f"{weights.fingerprint} with LoRA {fingerprint(adapter.files)}"
        return replace(weights, tensors=tensors, fingerprint=merged)

    def encoding_of(name: str) -> Encoding | None:
        assert base.encoding_of
        stored = base.encoding_of(_TABLE if unties and name == _HEAD else name)
        if name in changed and stored and stored.quantized:
            # Rounding to the base model's few bits again would erase most of a small update.
            return INT8 if base.precision else None
        return None if is_stale(name) else stored

    return replace(
        untied if unties else base,
        open_weights=open_weights,
        encoding_of=base.encoding_of and encoding_of,
        adapter_files=base.adapter_files + adapter.files,
    )


def _translate(adapter: Adapter, config: Config, model: str) -> list[dict[str, Weight]]:
    """Returns the adapter's updates, replacements and magnitudes under the graph's names."""

    def misfit(cause: str) -> InputError:
        return InputError(
            f"The LoRA adapter {adapter.files[0]} does not fit {model}: {cause}. Open the model "
            "that it was trained on."
        )

    if adapter.architecture and adapter.architecture not in config.gguf_architectures:
        raise misfit(f"it is for the architecture {adapter.architecture!r:.60}")
    hook = config.weights_from_gguf if adapter.architecture else config.sanitize

    def checked(tensors: Mapping[str, Weight], shapes: Shapes) -> dict[str, Weight]:
        try:
            renamed = {name: w for name, w in hook(tensors).items() if ":" not in name}
        except InputError as error:
            raise misfit(str(error).partition(". ")[0]) from None
        for name, weight in renamed.items():
            if name not in shapes:
                raise misfit(f"it changes {name:.100}, which the model does not have")
            if weight.shape != shapes[name]:
                raise misfit(f"its {name} is {list(weight.shape)}, not {list(shapes[name])}")
        return renamed

    shapes = config.graph().shapes
    if not (updates := checked(adapter.updates, shapes)):
        raise misfit("it has no LoRA factors for any of the model's matrices")
    columns = {name: (update.shape[0], 1) for name, update in updates.items()}
    return [updates, checked(adapter.replacements, shapes), checked(adapter.magnitudes, columns)]
