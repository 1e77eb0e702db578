"""Picks a GGUF model from a folder by its quantisation, and finds the shards of a split one."""

import logging
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from finback.errors import InputError
from finback.formats.gguf.container import MAGIC, Header, read_header
from finback.formats.source import Source, peek_file

log = logging.getLogger(__name__)

_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|imatrix[^/]*$|(^|/)(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?(?:16|32)|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE
)
_USUAL = ("Q4_K_M", "Q8_0")


def is_named_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf_file(path: Path) -> bool:
    """Whether a path is a GGUF file by its suffix or, like Ollama's blobs, by its first bytes."""
    return path.is_file() and (is_named_gguf(path.name) or peek_file(path, 0, 4)[0] == MAGIC)


def shard_names(name: str) -> list[str]:
    """Returns the names of all shards of the model that the file `name` belongs to."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    return [f"{match[1]}{i + 1:05}{match[3]}" for i in range(max(1, int(match[4])))]


def models_in(files: Collection[str]) -> list[str]:
    """Lists the GGUF models among `files`, each by the name of its first shard."""
    named = (name for name in files if is_named_gguf(name))
    firsts = sorted({shard_names(name)[0] for name in named})
    # "imatrix" is also part of the names of models that were quantised with one.
    return [
        n for n in firsts if not _NO_MODEL.search(n) or ("imatrix" in n.lower() and quantisation(n))
    ]


def quantisation(name: str) -> str:
    """Returns the quantisation that a file's name ends with, such as Q4_K_M, or an empty string."""
    found = _QUANTISATION.findall(name)
    return _canonical(found[-1]) if found else ""


def matching(models: list[str], tag: str) -> list[str]:
    """Returns the models whose file name or quantisation, such as Q4_K_M, equals `tag`."""
    named = [n for n in models if tag.upper() in (n.upper(), n.upper().rpartition("/")[2])]
    exact = [n for n in models if quantisation(n) == _canonical(tag)]
    return named or exact or [n for n in models if quantisation(n) == f"UD-{_canonical(tag)}"]


def _canonical(tag: str) -> str:
    """Normalises a quantisation tag to llama.cpp's spelling, so fp16 becomes F16.

    Ollama and Qwen use the spelling fp16.
    """
    return re.sub(r"^FP(?=16|32)", "F", tag.upper())


def choose(source: Source, within: str, tag: str, *, quietly: bool = False) -> str:
    if within in source.files:
        return shard_names(within)[0]
    models = models_in([name for name in source.files if name.startswith(within and f"{within}/")])
    found = (
        matching(models, tag)
        if tag
        else [*(n for t in _USUAL for n in matching(models, t)), *models]
    )
    if not found:
        held = ", ".join(dict.fromkeys(quantisation(name) or name for name in models))
        raise InputError(
            f"{source.name} has no GGUF file for {tag or within}. "
            + (f"It has {held}." if held else "Name it without a colon and a tag.")
        )
    if len(found if tag else models) > 1 and not quietly:
        log.info("%s has several GGUF files. Using %s.", source.name, found[0])
    return found[0]


def read_shards(source: Source, first: str) -> dict[str, Header]:
    names = shard_names(first)
    if missing := [name for name in names if name not in source.files]:
        raise InputError(
            f"{source.name} lacks {missing[0]}. Put all {len(names)} shards in one folder."
        )
    headers = {
        name: read_header(str(source.place(name)), partial(source.peek, name)) for name in names
    }
    tensors = [tensor.name for header in headers.values() for tensor in header.tensors]
    for index, header in enumerate(headers.values()):
        usual = {"split.no": 0, "split.count": 1, "split.tensors.count": len(tensors)}
        said = [str(header.keys.get(key) or default) for key, default in usual.items()]
        if said != list(map(str, (index, len(names), len(tensors)))):
            raise InputError(
                f"{header.origin} does not belong with the files beside it: it is shard "
                f"{said[0]:.9} (from 0) of {said[1]:.9} with {said[2]:.9} tensors in all, where "
                f"its name makes it {index} of {len(names)} with {len(tensors)}. Fetch all shards "
                "again, and keep their names."
            )
    if len(set(tensors)) < len(tensors):
        raise InputError(f"{headers[first].origin} has two tensors of one name. Fetch it again.")
    return headers
