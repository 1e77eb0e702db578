"""A GGUF model as a checkpoint. Only its headers are read until the weights are opened."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np

from finback.errors import InputError
from finback.formats.base import (
    Checkpoint,
    Format,
    GenerationConfig,
    Selection,
    Shapes,
    Weight,
    Weights,
    fingerprint,
)
from finback.formats.gguf import shards
from finback.formats.gguf.config import Keys, read_config
from finback.formats.gguf.container import Header
from finback.formats.gguf.tensors import Shard, Tensor, decoded, named_weights
from finback.formats.gguf.vocabulary import end_tokens, read_tokenizer
from finback.formats.source import Source
from finback.options.foreign.llama_cpp import with_own_penalties
from finback.options.loading import Precision
from finback.options.sampling import SamplingParams
from finback.quant.encoding import Encoding, Floats, to_floats

_SAMPLING = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
# By general.file_type, the mixtures that are not named after their commonest type.
_MIXTURES = {
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    21: "Q2_K_S",
    22: "IQ3_XS",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
}
_LONGEST_VECTOR = 4096


def _holds(source: Source, selection: Selection) -> bool:
    if selection.within in source.files:
        return shards.is_named_gguf(selection.within)
    prefix = selection.within and f"{selection.within}/"
    return bool(
        selection.tag or any(name.startswith(prefix) for name in shards.models_in(source.files))
    )


def _is_whole(source: Source, selection: Selection) -> bool:
    try:
        first = shards.choose(source, selection.within, selection.tag, quietly=True)
    except InputError:
        return False
    return all(name in source.files for name in shards.shard_names(first))


def _read(source: Source, selection: Selection) -> Checkpoint:
    first = shards.choose(source, selection.within, selection.tag)
    headers = shards.read_shards(source, first)
    header, files = headers[first], {name: Shard() for name in headers}
    places = {info.name: (name, info) for name, own in headers.items() for info in own.tensors}

    def vector(tensor: str) -> Floats:
        name, info = places[tensor]
        if len(info.shape) > 1 or info.shape[0] > _LONGEST_VECTOR:
            raise InputError(f"{header.origin}: {tensor} is not a short vector. Fetch it again.")
        data = source.peek(name, info.start, info.stop - info.start)[0]
        return to_floats(decoded(info, np.frombuffer(data, np.uint8)))

    config = read_config(header, {tensor: info for tensor, (_, info) in places.items()}, vector)
    stored = {
        tensor: Tensor(
            files[name],
            info,
            (math.prod(info.shape[:-1]), info.shape[-1]) if info.shape[1:] else info.shape,
        )
        for tensor, (name, info) in places.items()
    }
    weights, main = named_weights(stored, config), _main_encoding(stored)
    mixture = _MIXTURES.get(Keys(header).get("general.file_type", int, 0))
    return Checkpoint(
        name=f"{source.name}/{first}",
        config=config,
        config_origin=header.origin,
        generation=GenerationConfig(_sampling(header), end_tokens(header)),
        tokenizer=read_tokenizer(header),
        open_weights=partial(_open_weights, source, headers, files, weights),
        encoding_of=lambda name: weights[name].encoding if name in weights else None,
        precision=_precision(main),
        label=mixture or str(main),
        format="gguf",
    )


FORMAT = Format(_holds, _is_whole, _read, suffix=".gguf")


def _open_weights(
    source: Source,
    headers: Mapping[str, Header],
    files: Mapping[str, Shard],
    weights: Mapping[str, Weight],
    _: Shapes,
) -> Weights:
    paths = source.fetch(list(headers))
    for path, header, shard in zip(paths, headers.values(), files.values(), strict=True):
        if path.stat().st_size != header.size:
            raise InputError(f"{path} has changed since it was opened. Run this again.")
        shard.open(path)
    return Weights(weights, fingerprint(paths))


def _main_encoding(stored: Mapping[str, Tensor]) -> Encoding:
    """That of the most weights in the layers."""
    counts = Counter[Encoding]()
    for name, tensor in stored.items():
        counts[tensor.encoding] += math.prod(tensor.shape) if name.startswith("blk.") else 0
    return counts.most_common(1)[0][0]


def _precision(main: Encoding) -> Precision:
    """The -p that leaves it as it is."""
    return cast(Precision, f"int{max(main.bits, 3)}" if main.quantized else main.precision)


def _sampling(header: Header) -> SamplingParams:
    try:
        given = Keys(header, "general.sampling.").renamed(_SAMPLING)
        return SamplingParams(**with_own_penalties(given))
    except InputError as error:
        raise InputError(f"{header.origin}: {error}") from None
