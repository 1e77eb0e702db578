"""Encoder embedding models, such as BERT, which run from their published ONNX graphs."""

from dataclasses import replace
from pathlib import PurePosixPath

from finback.errors import InputError
from finback.files.documents import read_object
from finback.formats.base import Checkpoint, GenerationConfig, Selection, Weights
from finback.formats.pooling import MODULES, Pooling, read_pooling
from finback.formats.sidecars import read_tokenizer_files
from finback.formats.source import Source, fetch_optional
from finback.options.sampling import SamplingParams

_MODEL_TYPES = ["albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert"]
_MODEL_TYPES += ["mpnet", "new", "nomic_bert", "roberta", "xlm-roberta"]
_GRAPHS = ("onnx/model.onnx", "model.onnx")


def holds(source: Source, selection: Selection) -> bool:
    if selection.within not in ("", "onnx") and not selection.within.endswith(".onnx"):
        return False  # a subfolder holds another model than the one that the root describes
    if MODULES not in source.files and not _graph_name(source, selection):
        return False
    return read_object(fetch_optional(source, "config.json")).get("model_type") in _MODEL_TYPES


def is_whole(source: Source, selection: Selection) -> bool:
    return bool(_graph_name(source, selection)) and holds(source, selection)


def _graph_name(source: Source, selection: Selection) -> str | None:
    named = [selection.within] if selection.within.endswith(".onnx") else _GRAPHS
    return next((name for name in named if name in source.files), None)


def read(source: Source, selection: Selection) -> Checkpoint:
    from finback.formats.onnx.graph_file import GraphFile

    if not (name := _graph_name(source, selection)):
        raise InputError(
            f"{source.name} is an encoder, which runs from an ONNX graph, but it has no "
            f"{_GRAPHS[0]}. Export one with `optimum-cli export onnx`, or pick another model."
        )
    pooling, tokenizer = read_pooling(source) or Pooling(None), read_tokenizer_files(source)
    config, graph = source.fetch(["config.json", name])
    for data in GraphFile(graph).data_files():
        if not fetch_optional(source, str(PurePosixPath(name).with_name(data))):
            raise InputError(f"{source.name} has no {data}, which {name} needs. Fetch it.")
    return Checkpoint(
        name=source.name if name in _GRAPHS else f"{source.name}/{name}",
        config=read_object(config),
        config_origin=str(config),
        generation=GenerationConfig(SamplingParams(), frozenset()),
        tokenizer=tokenizer,
        open_weights=lambda _: Weights({}, ""),  # ONNX Runtime reads its own
        format="encoder",
        onnx_only_reason="it is an encoder",
        pooling=replace(pooling, encoder=graph),
    )
