"""Dummy checkpoints: a model's real shapes with random weights, to measure speed and memory."""

import itertools
import math
import zlib
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from finback.errors import InputError
from finback.formats.base import (
    Checkpoint,
    GenerationConfig,
    Shapes,
    TokenizerConfig,
    TokenizerFiles,
    Weights,
)
from finback.formats.schemes import read_scheme, stored_precision
from finback.formats.sidecars import float_type
from finback.hub.catalog import Entry, Markers
from finback.models.registry import with_family
from finback.options import SamplingParams
from finback.quant.encoding import FP32, Encoding, Floats

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MARKERS = (BOS, EOS, "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}<｜User｜>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<｜Assistant｜>"
    "{{ m.content.split('</think>')[-1] + eos_token }}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<｜Assistant｜><think>\\n' }}{% endif %}"
)
SUFFIX = " (dummy)"


@cache
def _noise() -> Floats:
    # Drawing billions of random numbers would take longer than packing them. This pool repeats
    # instead, and its prime length keeps any two rows from being equal.
    return np.random.default_rng(0).standard_normal(4_000_037, np.float32) * np.float32(0.02)


@dataclass(frozen=True)
class RandomWeight:
    name: str
    shape: tuple[int, ...]
    encoding: Encoding = FP32

    def rows(self, start: int, stop: int) -> Floats:
        noise, width = _noise(), math.prod(self.shape[1:])
        first = (zlib.crc32(self.name.encode()) + start * width) % len(noise)
        values = noise[first : first + (stop - start) * width]
        if missing := (stop - start) * width - len(values):
            values = np.concatenate([values, np.resize(noise, missing)])
        values = values.reshape(stop - start, *self.shape[1:])
        return values + np.float32(1) if "norm" in self.name else values


def random_weights(shapes: Shapes) -> Weights:
    return Weights({name: RandomWeight(name, shape) for name, shape in shapes.items()}, "random")


def with_random_weights(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.format == "gguf":
        raise InputError("A GGUF file runs with its own weights. Drop --load-format dummy.")
    return replace(checkpoint, name=checkpoint.name + SUFFIX, open_weights=random_weights)


def dummy_checkpoint(entry: Entry) -> Checkpoint:
    scheme = read_scheme(entry.config, entry.repo)
    tokenizer = TokenizerFiles(
        lambda: byte_tokenizer(entry.markers, entry.config["vocab_size"]),
        "the generated tokenizer",
        TokenizerConfig(bos_token=BOS, eos_token=EOS, add_bos_token=True),
        TEMPLATE,
    )
    checkpoint = Checkpoint(
        name=entry.repo,
        config=entry.config,
        config_origin=entry.repo,
        generation=GenerationConfig(SamplingParams(), frozenset()),
        tokenizer=tokenizer,
        open_weights=random_weights,
        floats=float_type(entry.config),
        encoding_of=scheme.encoding if scheme else None,
        precision=stored_precision(scheme),
    )
    return with_random_weights(with_family(checkpoint))


def byte_tokenizer(markers: Markers, size: int) -> str:
    """Builds the tokenizer.json of a dummy model, whose tokens are bytes and made-up words.

    `markers` gives the ids of DeepSeek-R1's special tokens.
    """
    merges = (
        ("Ġ" + "".join(letters[:-1]), letters[-1])
        for length in itertools.count(1)
        for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=length)
    )
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    used = list(itertools.islice(merges, size - len(alphabet) - len(MARKERS)))
    pieces = alphabet + [left + right for left, right in used]
    for token, marker in sorted(zip(astuple(markers), MARKERS, strict=True)):
        pieces.insert(token, marker)

    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, used))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(m, special=m in (BOS, EOS), normalized=False) for m in MARKERS]
    )
    return str(tokenizer.to_str())
