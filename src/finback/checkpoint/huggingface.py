"""Checkpoints in the layout that transformers saves."""

from functools import partial

from finback.checkpoint.base import Checkpoint, Shapes, TokenizerFiles, Weights, fingerprint
from finback.checkpoint.config import ModelConfig, read_config, read_generation
from finback.checkpoint.fields import Fields
from finback.checkpoint.scaled import with_scales
from finback.checkpoint.source import Source, fetch_optional
from finback.checkpoint.tensor_file import read_header
from finback.checkpoint.text_file import read_text
from finback.errors import InputError
from finback.params import Precision
from finback.quant.encoding import FP8

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS: dict[str, Precision] = {"float32": "fp32", "float16": "fp16"}
_UNSUPPORTED = {
    ".gguf": "GGUF, llama.cpp's format",
    ".bin": "a pickle, which could run code",
    ".pt": "a pickle, which could run code",
    ".pth": "a pickle, which could run code",
}


def read_checkpoint(source: Source) -> Checkpoint:
    if not has_weights(source):
        for name in sorted(source.files):
            refuse_other_format(f"{source.name}/{name}")
    for name in ("config.json", "tokenizer.json"):
        if name not in source.files:
            raise _incomplete(source, name)
    fields = Fields.read(fetch_optional(source, "config.json"))
    config = read_config(fields)
    shards = shard_names(source)
    if missing := [name for name in shards if name not in source.files]:
        raise _incomplete(source, missing[0] if has_weights(source) else f"{_SINGLE} or {_INDEX}")
    generation = Fields.read(fetch_optional(source, "generation_config.json"))
    return Checkpoint(
        source.name,
        config,
        read_generation(generation, fields),
        read_tokenizer_files(source),
        partial(_open_weights, source, shards, config),
        floats=float_type(fields),
    )


def float_type(config: Fields) -> Precision:
    return _FLOATS.get(str(config.data.get("dtype") or config.data.get("torch_dtype")), "bf16")


def has_weights(source: Source) -> bool:
    return _SINGLE in source.files or _INDEX in source.files


def is_complete(source: Source) -> bool:
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *shard_names(source)]
    return all(name in source.files for name in needed)


def refuse_other_format(path: str) -> None:
    for suffix, kind in _UNSUPPORTED.items():
        if path.lower().endswith(suffix) and not path.endswith("training_args.bin"):
            raise InputError(
                f"{path} is {kind}, and is not supported. Open the model's safetensors "
                "version by its Hub id or folder; Finback quantises it itself."
            )


def shard_names(source: Source) -> list[str]:
    if _SINGLE in source.files or _INDEX not in source.files:
        return [_SINGLE]
    files = Fields.read(fetch_optional(source, _INDEX)).section("weight_map")
    return sorted({files.need(tensor, str) for tensor in files.data})


def read_tokenizer_files(source: Source) -> TokenizerFiles:
    [definition] = source.fetch(["tokenizer.json"])
    config = Fields.read(fetch_optional(source, "tokenizer_config.json"))
    special = Fields.read(fetch_optional(source, "special_tokens_map.json"))
    config = Fields({**special.data, **config.data}, config.file or special.file)

    if template_file := fetch_optional(source, "chat_template.jinja"):
        template: str | None = read_text(template_file)
    elif isinstance(named := config.data.get("chat_template"), list):
        entries = [Fields(e, config.file, "chat_template.") for e in named if isinstance(e, dict)]
        templates = {entry.need("name", str): entry.need("template", str) for entry in entries}
        template = templates.get("default")
    else:
        template = config.get("chat_template", str, None)
    origin = str(template_file or config.file)
    return TokenizerFiles(
        partial(read_text, definition), str(definition), config, template or None, origin
    )


def _open_weights(
    source: Source, shards: list[str], config: ModelConfig, wanted: Shapes
) -> Weights:
    paths = source.fetch(shards)
    stored = {name: tensor for path in paths for name, tensor in read_header(path)[0].items()}
    tensors = with_scales(stored, wanted, config.scheme.block if config.scheme else FP8.block)
    # Of two tied tensors, a writer may have kept either.
    if "lm_head.weight" in tensors and "lm_head.weight" not in wanted:
        tensors.setdefault("model.embed_tokens.weight", tensors["lm_head.weight"])
    return Weights(tensors, fingerprint(paths))


def _incomplete(source: Source, name: str) -> InputError:
    return InputError(
        f"{source.name} has no {name}. A model needs config.json, tokenizer.json and all its "
        "safetensors files; check the path, or fetch what is missing."
    )
