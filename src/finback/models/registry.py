"""Finds the family of a checkpoint, and applies that family's hooks to it."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from finback import models
from finback.errors import InputError
from finback.files.documents import Document
from finback.formats.base import Checkpoint, Shapes, Weights
from finback.formats.gguf.model import GgufModel
from finback.models.base import Config
from finback.quant.encoding import Encoding
from finback.quant.integer import INT8


def _find_families() -> list[type[Config]]:
    """Imports every module of this package, and returns its families with subclasses first."""
    for module in pkgutil.iter_modules(models.__path__, f"{models.__name__}."):
        if module.name != __name__:
            import_module(module.name)
    families = Config.__subclasses__()
    for family in families:
        families += family.__subclasses__()
    return families[::-1]


# A name that a subclass inherits or repeats belongs to its parent, which comes later here.
_ALL = _find_families()
FAMILIES = {name: family for family in _ALL for name in family.model_types}
GGUF_FAMILIES = {name: family for family in _ALL for name in family.gguf_architectures}


class _Named(Document):
    model_type: str


def read_config(checkpoint: Checkpoint) -> Config:
    if checkpoint.onnx_only_reason:
        return Config.parse(checkpoint.config, checkpoint.config_origin)
    return parse_config(checkpoint.config, checkpoint.config_origin)


def parse_config(config: Mapping[str, Any], origin: str) -> Config:
    if (name := _Named.parse(config, origin).model_type) not in FAMILIES:
        raise InputError(
            f"{origin}: model_type is {name!r}, but this version runs only "
            f"{', '.join(sorted(FAMILIES))} models. `finback models list` shows some."
        )
    return FAMILIES[name].parse(config, origin)


def with_family(stored: Checkpoint) -> Checkpoint:
    """Applies the family's `sanitize` and `quantized_name` to a checkpoint from transformers."""
    config = cache(lambda: read_config(stored))  # lazy: a tokenizer is usable without a family

    def open_weights(wanted: Shapes) -> Weights:
        weights = stored.open_weights(wanted)
        return replace(weights, tensors=config().sanitize(weights.tensors))

    def encoding_of(weight: str) -> Encoding | None:
        assert stored.encoding_of
        if name := config().quantized_name(weight):
            return stored.encoding_of(name)
        return INT8 if stored.precision else None  # as for other floats among integer weights

    return replace(
        stored, open_weights=open_weights, encoding_of=stored.encoding_of and encoding_of
    )


def from_gguf(file: GgufModel) -> Checkpoint:
    """Converts a GGUF model into a Checkpoint, using the hooks of its model family."""
    if "adapter.type" in file.header.keys:
        raise InputError(f"{file.origin} is a LoRA adapter. Open its base model, with --lora.")
    if not (family := GGUF_FAMILIES.get(file.architecture)):
        raise InputError(
            f"{file.origin} has the architecture {file.architecture!r:.60}, but this version runs "
            f"only {', '.join(sorted(GGUF_FAMILIES))}. `finback models list` shows some models."
        )
    config = {"model_type": family.model_types[0], **family.config_from_gguf(file)}
    weights = family.parse(config, file.origin).weights_from_gguf(file.tensors)
    return file.checkpoint(config, weights, family.tokenizer_from_gguf(file.header))
