"""Reads one variant of an ONNX folder into a checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from onnx import numpy_helper

from finback.errors import InputError
from finback.files.documents import Count, Document, read_object
from finback.files.text import refuse_lfs_pointer
from finback.formats.base import Checkpoint, GenerationConfig, Weight, Weights, fingerprint
from finback.formats.onnx.genai_config import read_settings
from finback.formats.onnx.graph_file import GraphFile, attributes
from finback.formats.onnx.lift import lift
from finback.formats.onnx.model import CacheShape, OnnxCheckpoint, OnnxModel
from finback.formats.onnx.settings import Settings, Stage, overlaid
from finback.formats.onnx.variants import SETTINGS, Variant
from finback.formats.onnx.walker import NotLiftable
from finback.formats.sidecars import read_generation, read_tokenizer_files
from finback.formats.source import Source, Subfolder, fetch_optional
from finback.options.foreign.genai import search_params

log = logging.getLogger(__name__)


class _Hints(Document):
    """The fields of config.json that supply the sizes which a graph leaves dynamic."""

    vocab_size: Count | None = None
    max_position_embeddings: Count = 4096
    hidden_size: int = 0
    num_attention_heads: Count = 1
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None


def read_folder(
    source: Source, variant: Variant, *, lifting: bool, overlay: Mapping[str, Any] | None
) -> Checkpoint:
    here, name = Subfolder(source, variant.path.parent), f"{source.name}/{variant.name}".rstrip("/")
    text = _nearest(source, variant.path, "tokenizer.json")
    if text is None:
        raise InputError(f"{name} has no tokenizer.json, beside it or above it. Add the model's.")
    settings = _settings(here, variant, overlay)
    graphs, paths = _graphs(here, settings)

    generation = _generation(settings, name) if SETTINGS in here.files else read_generation(text)
    tensors, not_lifted = dict[str, Weight](), None
    try:
        if not lifting or len(settings.stages) > 1 or settings.window:
            raise NotLiftable("it is a pipeline" if lifting else "ONNX Runtime was asked for")
        config, tensors = lift(graphs[settings.stages[0].filename], settings.names)
        longest = config["max_position_embeddings"]
        config["max_position_embeddings"] = min(longest, settings.context or longest)
        cache = CacheShape(
            *map(config.__getitem__, ("num_hidden_layers", "num_key_value_heads", "head_dim"))
        )
    except NotLiftable as reason:
        hints = _Hints.read(fetch_optional(text, "config.json"))
        (config, cache), not_lifted = _minimal_config(name, settings, graphs, hints), str(reason)
        log.debug("%s is not lifted: %s.", name, not_lifted)
    size = sum(path.stat().st_size for path in paths)
    weights = Weights(tensors, fingerprint(paths))
    model = OnnxModel(settings, graphs, size, variant, cache)
    return OnnxCheckpoint(
        name=name,
        config=config,
        config_origin=name,
        generation=generation,
        tokenizer=read_tokenizer_files(text),
        open_weights=lambda _: weights,
        encoding_of={name: tensor.encoding for name, tensor in tensors.items()}.get,
        precision=model.precision,
        format="onnx",
        onnx_only_reason=not_lifted,
        provider=next(iter(settings.stages[0].session.providers), None),
        onnx=model,
    )


def _nearest(source: Source, path: PurePosixPath, file: str) -> Source | None:
    folders = (Subfolder(source, folder) for folder in path.parents)
    return next((folder for folder in folders if file in folder.files), None)


def _settings(here: Source, variant: Variant, overlay: Mapping[str, Any] | None) -> Settings:
    chosen = variant.path.name
    if SETTINGS not in here.files:
        if overlay:
            raise InputError(f"{here.name} has no {SETTINGS} to lay the overlay on.")
        return Settings((Stage("decoder", chosen),))
    [path] = here.fetch([SETTINGS])
    settings = read_settings(overlaid(read_object(path), overlay or {}), str(path))
    if chosen == SETTINGS or len(settings.stages) > 1:
        return settings
    return replace(settings, stages=(replace(settings.stages[0], filename=chosen),))


def _graphs(here: Source, settings: Settings) -> tuple[dict[str, GraphFile], list[Path]]:
    """Fetches and parses each stage's graph, and returns the graphs and their files' paths.

    The paths include the external data files, which are checked for truncation.
    """

    def fetched(names: list[str], user: str) -> list[Path]:
        for name in names:
            if name not in here.files:
                raise InputError(f"{here.name} has no {name}, which {user} needs. Fetch it.")
        return here.fetch(names)

    files = list(dict.fromkeys(stage.filename for stage in settings.stages))
    paths = fetched(files, SETTINGS)
    graphs = {file: GraphFile(path) for file, path in zip(files, paths, strict=True)}
    for file, graph in graphs.items():
        sizes = {
            str(PurePosixPath(file).parent / n): size for n, size in graph.data_files().items()
        }
        for path, least in zip(fetched(list(sizes), file), sizes.values(), strict=True):
            refuse_lfs_pointer(path)
            if (size := path.stat().st_size) < least:
                raise InputError(
                    f"{path} has {size} bytes, but {file} needs {least}. Fetch it again."
                )
            paths.append(path)
    return graphs, list(dict.fromkeys(paths))


def _generation(settings: Settings, name: str) -> GenerationConfig:
    search = dict(settings.search)
    if search.get("do_sample") and search.get("top_k") == 1:
        del search["top_k"]  # old builders wrote it whatever the model said
    try:
        sampling = search_params(search)
    except InputError as error:
        raise InputError(f"{name}/{SETTINGS}: search.{error}") from None
    return GenerationConfig(sampling, frozenset(settings.eos), search.get("max_length") or None)


def _minimal_config(
    name: str, settings: Settings, graphs: Mapping[str, GraphFile], hints: _Hints
) -> tuple[dict[str, Any], CacheShape]:
    """Returns a minimal config and the KV cache's shape, for a graph that ONNX Runtime must run."""
    inputs = {n: port for graph in graphs.values() for n, port in graph.inputs.items()}
    outputs = {n: port for graph in graphs.values() for n, port in graph.outputs.items()}
    pattern, logits = settings.names["past_key_names"], outputs.get(settings.names["logits"])
    layers = sum(pattern.replace("%d", str(i)) in inputs for i in range(len(inputs)))
    keys = inputs.get(pattern.replace("%d", "0"))
    if logits is None or keys is None or len(keys.dims) != 4:
        raise InputError(
            f"{name} is not a decoder with a cache: it needs the input {pattern} and the output "
            f"{settings.names['logits']}. Export it for text-generation-with-past."
        )
    _, kv_heads, fixed_length, head_size = keys.dims
    vocab_size = (logits.dims[-1] if logits.dims else None) or settings.vocab_size
    vocab_size, kv_heads = vocab_size or hints.vocab_size, kv_heads or hints.num_key_value_heads
    head_size = head_size or settings.head_size or hints.head_dim
    head_size = head_size or hints.hidden_size // hints.num_attention_heads
    if not (vocab_size and kv_heads and head_size > 0):
        raise InputError(f"{name} leaves its sizes open. Put the model's config.json beside it.")
    context = settings.context or hints.max_position_embeddings
    if settings.model_type.startswith("phi"):
        context = min(context, *(_short_context(graph) or context for graph in graphs.values()))
    config = {
        "vocab_size": vocab_size,
        "max_position_embeddings": min(context, fixed_length or context),
    }
    return config | {"model_type": "onnx"}, CacheShape(layers, kv_heads, head_size)


def _short_context(file: GraphFile) -> int | None:
    """Returns the sequence length at which a LongRoPE graph switches to its long factors.

    The keys in its KV cache would keep the short factors, so the context is limited to this length.
    A lifted graph has no such limit, since it can use the long factors from the start.
    """
    constants = {n.output[0]: attributes(n).get("value") for n in file.graph.node if not n.input}
    for node in file.graph.node:
        limit = constants.get(node.input[-1]) if node.op_type.startswith("Greater") else None
        if limit is not None and limit.data_type in (limit.INT32, limit.INT64):
            return int(numpy_helper.to_array(limit).max(initial=0))
    return None
