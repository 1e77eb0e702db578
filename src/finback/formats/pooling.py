"""Recognises an embedding model, and reads how it pools a text's hidden states into one vector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finback.errors import InputError
from finback.files.documents import Count, Document
from finback.files.text import read_json
from finback.formats.source import Source, fetch_optional
from finback.options.loading import PoolingKind

MODULES = "modules.json"  # the steps of a sentence-transformers model
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_KINDS: dict[str, PoolingKind] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    "lasttoken": "last",
}


@dataclass(frozen=True)
class Pooling:
    kind: PoolingKind | None  # None if the model's files do not say
    max_tokens: int | None = None  # of one text, if fewer than the model has positions for
    encoder: Path | None = None  # an encoder's ONNX graph; a decoder runs on the engine
    # The ids that go before and after a text, where the tokenizer does not add them itself.
    wrapping: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())


class _Module(Document):
    type: str
    path: str = ""


class _Modules(Document):
    modules: list[_Module]


class _PoolingConfig(Document, extra="allow"):
    pooling_mode: str | None = None  # older files have a flag for each mode in its place


class _TextConfig(Document):
    max_seq_length: Count | None = None
    do_lower_case: Literal[False] = False
    default_prompt_name: None = None


def read_pooling(source: Source) -> Pooling | None:
    """Reads a model's pooling settings from its sentence-transformers files.

    Returns None if the model has no such files.
    """
    if not (path := fetch_optional(source, MODULES)):
        return None
    listed = _Modules.parse({"modules": read_json(path)}, path).modules
    folders = {module.type.rpartition(".")[2]: module.path for module in listed}
    for name in sorted(folders.keys() - _KNOWN_MODULES):
        raise InputError(f"{source.name} has a {name:.60} module, which is not supported.")
    config = _PoolingConfig.read(fetch_optional(source, f"{folders.get('Pooling')}/config.json"))
    flags = (name for name, value in (config.model_extra or {}).items() if value is True)
    modes = [n.removeprefix("pooling_mode_") for n in flags if n.startswith("pooling_mode_")]
    mode = config.pooling_mode or "+".join(modes)
    if mode and mode not in _KINDS:
        raise InputError(f"{source.name} pools by {mode:.60}, which is not supported.")
    _TextConfig.read(fetch_optional(source, "config_sentence_transformers.json"))
    text = _TextConfig.read(fetch_optional(source, "sentence_bert_config.json"))
    return Pooling(_KINDS.get(mode), text.max_seq_length)
