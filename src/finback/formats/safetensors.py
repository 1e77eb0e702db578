"""Checkpoints in the layout that transformers saves."""

from functools import partial

from pydantic import Field

from finback.errors import InputError
from finback.files.documents import Document, read_object
from finback.formats.base import Checkpoint, Format, Selection, Shapes, Weights, fingerprint
from finback.formats.fused import fusions, unfused, unstacked
from finback.formats.packed_integers import with_packed
from finback.formats.scaled import with_scales
from finback.formats.schemes import PackedIntegers, Scheme, read_scheme, stored_precision
from finback.formats.sidecars import (
    float_type,
    read_generation,
    read_tokenizer_files,
    tokenizer_file,
)
from finback.formats.source import Source, Subfolder, fetch_optional
from finback.formats.tensor_file import read_header
from finback.quant.small_floats import FP8

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_UNSUPPORTED = {
    ".bin": "a pickle, which could run code",
    ".pt": "a pickle, which could run code",
    ".pth": "a pickle, which could run code",
}


class _Index(Document):
    weight_map: dict[str, str] = Field(default_factory=dict)


def _read(source: Source, selection: Selection) -> Checkpoint:
    has_weights, source = _holds(source, selection), Subfolder(source, selection.within)
    for name in () if has_weights else sorted(source.files):
        refuse_other_format(f"{source.name}/{name}")
    for name in ("config.json", tokenizer_file(source)):
        if name not in source.files:
            raise _incomplete(source, name)
    [path], shards = source.fetch(["config.json"]), _shard_names(source)
    config = read_object(path)
    scheme = read_scheme(config, path)
    if missing := [name for name in shards if name not in source.files]:
        raise _incomplete(source, missing[0] if has_weights else f"{_SINGLE} or {_INDEX}")
    return Checkpoint(
        name=source.name,
        config=config,
        config_origin=str(path),
        generation=read_generation(source),
        tokenizer=read_tokenizer_files(source),
        open_weights=partial(_open_weights, source, shards, scheme),
        floats=float_type(config),
        encoding_of=scheme.encoding if scheme else None,
        precision=stored_precision(scheme),
    )


def _holds(source: Source, selection: Selection) -> bool:
    return not {_SINGLE, _INDEX}.isdisjoint(Subfolder(source, selection.within).files)


def _is_whole(source: Source, selection: Selection) -> bool:
    here = Subfolder(source, selection.within)
    needed = ["config.json", tokenizer_file(here), "tokenizer_config.json", *_shard_names(here)]
    return all(name in here.files for name in needed)


FORMAT = Format(_holds, _is_whole, _read)


def refuse_other_format(path: str) -> None:
    for suffix, kind in _UNSUPPORTED.items():
        if path.lower().endswith(suffix) and not path.endswith("training_args.bin"):
            raise InputError(
                f"{path} is {kind}, and is not supported. Open the model's safetensors "
                "version by its Hub id or folder; Finback quantises it itself."
            )


def _shard_names(source: Source) -> list[str]:
    if _SINGLE in source.files or _INDEX not in source.files:
        return [_SINGLE]
    return sorted(set(_Index.read(fetch_optional(source, _INDEX)).weight_map.values()))


def _open_weights(
    source: Source, shards: list[str], scheme: Scheme | None, wanted: Shapes
) -> Weights:
    paths = source.fetch(shards)
    stored = {name: tensor for path in paths for name, tensor in read_header(path)[0].items()}
    experts, stored = unstacked(stored, wanted)
    fused = fusions(wanted, stored)
    matrices = {**wanted, **{name: fusion.shape for name, fusion in fused.items()}}
    if isinstance(scheme, PackedIntegers):
        tensors = with_packed(stored, matrices, scheme.layout)
    else:
        tensors = with_scales(stored, matrices, (scheme or FP8).block)
    tensors = unfused(tensors, fused) | experts
    # Of two tied tensors, a writer may have kept either.
    if "lm_head.weight" in tensors and "lm_head.weight" not in wanted:
        tensors.setdefault("model.embed_tokens.weight", tensors["lm_head.weight"])
    return Weights(tensors, fingerprint(paths))


def _incomplete(source: Source, name: str) -> InputError:
    return InputError(
        f"{source.name} has no {name}. A model needs config.json, tokenizer.json and all its "
        "safetensors files; check the path, or fetch what is missing."
    )
