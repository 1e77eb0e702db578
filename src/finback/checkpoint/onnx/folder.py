"""From a chosen variant to a checkpoint."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx

from finback.checkpoint.base import Checkpoint, Weight, Weights, fingerprint
from finback.checkpoint.config import GenerationConfig, ModelConfig, read_generation
from finback.checkpoint.fields import Fields
from finback.checkpoint.huggingface import read_tokenizer_files
from finback.checkpoint.onnx.graph_file import GraphFile, Tensor, attributes
from finback.checkpoint.onnx.lift import lift
from finback.checkpoint.onnx.settings import Settings, Stage, overlaid, read_settings, search_params
from finback.checkpoint.onnx.variants import SETTINGS, Variant
from finback.checkpoint.onnx.walker import NotLiftable
from finback.checkpoint.source import Source, Subfolder, fetch_optional
from finback.checkpoint.text_file import refuse_lfs_pointer
from finback.errors import InputError
from finback.params import Precision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnnxModel:
    """What ONNX Runtime needs to run a folder as it is."""

    settings: Settings
    graphs: Mapping[str, GraphFile]  # by file name
    size: int  # of all its files
    variant: Variant
    obstacle: str | None  # why the weights could not be lifted

    @property
    def cache_type(self) -> np.dtype[Any]:
        keys = self.settings.names["past_key_names"].replace("%d", "0")
        return next(g.inputs[keys].dtype for g in self.graphs.values() if keys in g.inputs)

    @cached_property
    def precision(self) -> Precision:
        """That in which most of the weights' bytes are stored."""
        sizes = Counter[Precision]()
        for graph in self.graphs.values():
            for node in graph.graph.node:
                name = node.input[1] if "MatMul" in node.op_type and len(node.input) > 1 else ""
                if weight := graph.initializers.get(name):
                    sizes[_precision(node, weight)] += weight.size
        return max(sizes, key=sizes.__getitem__, default=self.variant.precision or "fp32")


def read_folder(
    source: Source, variant: Variant, *, lifting: bool, overlay: Mapping[str, Any] | None
) -> Checkpoint:
    here, name = Subfolder(source, variant.path.parent), f"{source.name}/{variant.name}".rstrip("/")
    text = _nearest(source, variant.path, "tokenizer.json")
    if text is None:
        raise InputError(f"{name} has no tokenizer.json, beside it or above it. Add the model's.")
    settings = _settings(here, variant, overlay)
    graphs, paths = _graphs(here, settings)

    fields = Fields.read(fetch_optional(text, "config.json"))
    generation = _generation(settings, text, fields, name, configured=SETTINGS in here.files)
    tensors, obstacle = dict[str, Weight](), None
    try:
        if not lifting or len(settings.stages) > 1 or settings.window:
            raise NotLiftable("it is a pipeline" if lifting else "ONNX Runtime was asked for")
        config, tensors = lift(graphs[settings.stages[0].filename], settings.names)
        config = replace(config, context=min(config.context, settings.context or config.context))
    except NotLiftable as reason:
        config, obstacle = _outline(name, settings, graphs, fields), str(reason)
        log.debug("%s is not lifted: %s.", name, obstacle)

    size = sum(path.stat().st_size for path in paths)
    weights = Weights(tensors, fingerprint(paths))
    model = OnnxModel(settings, graphs, size, variant, obstacle)
    return Checkpoint(
        name, config, generation, read_tokenizer_files(text), lambda _: weights, model
    )


def _precision(product: onnx.NodeProto, weight: Tensor) -> Precision:
    nibbles = "Bnb4" in product.op_type or attributes(product).get("bits") == 4
    return weight.floats or ("int4" if nibbles else "int8")


def _nearest(source: Source, path: PurePosixPath, file: str) -> Source | None:
    folders = (Subfolder(source, folder) for folder in path.parents)
    return next((folder for folder in folders if file in folder.files), None)


def _settings(here: Source, variant: Variant, overlay: Mapping[str, Any] | None) -> Settings:
    chosen = variant.path.name
    if SETTINGS not in here.files:
        if overlay:
            raise InputError(f"{here.name} has no {SETTINGS} to lay the overlay on.")
        return Settings((Stage("decoder", chosen),))
    document = Fields.read(fetch_optional(here, SETTINGS))
    settings = read_settings(replace(document, data=overlaid(document.data, overlay or {})))
    if chosen == SETTINGS or len(settings.stages) > 1:
        return settings
    return replace(settings, stages=(replace(settings.stages[0], filename=chosen),))


def _graphs(here: Source, settings: Settings) -> tuple[dict[str, GraphFile], list[Path]]:
    """The graphs, and every file of theirs, once each is known to be there and whole."""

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


def _generation(
    settings: Settings, text: Source, config: Fields, name: str, *, configured: bool
) -> GenerationConfig:
    if not configured:
        return read_generation(Fields.read(fetch_optional(text, "generation_config.json")), config)
    search = dict(settings.search)
    if search.get("do_sample") and search.get("top_k") == 1:
        del search["top_k"]  # old builders wrote it whatever the model said
    try:
        sampling = search_params(search)
    except InputError as error:
        raise InputError(f"{name}/{SETTINGS}: search.{error}") from None
    return GenerationConfig(sampling, frozenset(settings.eos), search.get("max_length") or None)


def _outline(
    name: str, settings: Settings, graphs: Mapping[str, GraphFile], config: Fields
) -> ModelConfig:
    """The little that must be known of a graph that runs as it is."""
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
    head_size = head_size or settings.head_size or config.get("head_dim", int, None)
    context = settings.context or config.get("max_position_embeddings", int, 4096)
    return ModelConfig(
        architecture="onnx",
        vocab_size=vocab_size or config.count("vocab_size"),
        context=min(context, fixed_length or context),
        layers=layers,
        kv_heads=kv_heads or config.count("num_key_value_heads"),
        head_size=head_size or config.count("hidden_size") // config.count("num_attention_heads"),
    )
