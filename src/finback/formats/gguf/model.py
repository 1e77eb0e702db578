"""A GGUF model as its files describe it. Only the headers are read until the weights are opened.

Keys and tensors keep their GGUF names here. The model's family translates them (models/gguf.py).
"""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from finback.errors import InputError
from finback.formats.base import (
    Checkpoint,
    GenerationConfig,
    Selection,
    TokenizerFiles,
    Weight,
    Weights,
    fingerprint,
)
from finback.formats.gguf import shards
from finback.formats.gguf.container import Keys
from finback.formats.gguf.tensors import Shard, Tensor, decoded
from finback.formats.gguf.vocabulary import end_tokens
from finback.formats.source import Source
from finback.options.foreign.llama_cpp import with_own_penalties
from finback.options.loading import Precision
from finback.options.sampling import SamplingParams
from finback.quant.encoding import Encoding, Floats, to_floats

# Sampling options, and their keys under general.sampling.
_SAMPLING = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p")},
}
# By general.file_type: the quantisations that are not named after their commonest tensor type.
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


def holds(source: Source, selection: Selection) -> bool:
    if selection.within in source.files:
        return shards.is_named_gguf(selection.within)
    prefix = selection.within and f"{selection.within}/"
    return bool(
        selection.tag or any(name.startswith(prefix) for name in shards.models_in(source.files))
    )


def is_whole(source: Source, selection: Selection) -> bool:
    try:
        first = shards.choose(source, selection.within, selection.tag, quietly=True)
    except InputError:
        return False
    return all(name in source.files for name in shards.shard_names(first))


class GgufModel:
    """The keys and tensors of one GGUF file, or of all the shards of a split one."""

    def __init__(self, source: Source, selection: Selection) -> None:
        first = shards.choose(source, selection.within, selection.tag)
        self._source, self._headers = source, shards.read_shards(source, first)
        self._shards = {name: Shard(name) for name in self._headers}
        self.name, self.header = f"{source.name}/{first}", self._headers[first]
        self.origin = self.header.origin
        self.architecture = Keys(self.header).get("general.architecture", str)
        self.keys = Keys(self.header, f"{self.architecture}.")
        self.tensors = {
            info.name: Tensor(self._shards[name], info)
            for name, header in self._headers.items()
            for info in header.tensors
        }

    def vector(self, name: str) -> Floats:
        """Reads a short vector, such as RoPE's factors, without downloading the whole file."""
        shard, info = self.tensors[name].shard, self.tensors[name].info
        if len(info.shape) > 1 or info.shape[0] > _LONGEST_VECTOR:
            raise InputError(f"{self.origin}: {name} is not a short vector. Fetch it again.")
        data = self._source.peek(shard.name, info.start, info.stop - info.start)[0]
        return to_floats(decoded(info, np.frombuffer(data, np.uint8)))

    def open(self) -> list[Path]:
        """Downloads the files if necessary and opens them, after which tensors can be read."""
        paths = self._source.fetch(list(self._headers))
        for path, (name, header) in zip(paths, self._headers.items(), strict=True):
            if path.stat().st_size != header.size:
                raise InputError(f"{path} has changed since it was opened. Run this again.")
            self._shards[name].open(path)
        return paths

    def checkpoint(
        self, config: Mapping[str, Any], weights: Mapping[str, Weight], tokenizer: TokenizerFiles
    ) -> Checkpoint:
        """Builds this model's Checkpoint from its translated config, weights and tokenizer.

        The rest, such as the sampling defaults, is read the same way for every model family.
        """
        main = self._main_encoding()
        precision = f"int{max(main.bits, 3)}" if main.quantized else main.precision
        return Checkpoint(
            name=self.name,
            config=config,
            config_origin=self.origin,
            generation=GenerationConfig(self._sampling(), end_tokens(self.header)),
            tokenizer=tokenizer,
            open_weights=lambda _: Weights(weights, fingerprint(self.open())),
            encoding_of=lambda name: weights[name].encoding if name in weights else None,
            precision=cast(Precision, precision),
            label=_MIXTURES.get(Keys(self.header).get("general.file_type", int, 0), str(main)),
            format="gguf",
        )

    def _main_encoding(self) -> Encoding:
        """Returns the tensor type in which most of the layers' weights are stored."""
        counts = Counter[Encoding]()
        for name, tensor in self.tensors.items():
            counts[tensor.encoding] += math.prod(tensor.shape) if name.startswith("blk.") else 0
        return counts.most_common(1)[0][0]

    def _sampling(self) -> SamplingParams:
        try:
            given = Keys(self.header, "general.sampling.").renamed(_SAMPLING)
            return SamplingParams(**with_own_penalties(given))
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None
