"""Reads the tokenizer files, chat template and generation_config.json that transformers saves."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import Field, field_validator

from finback.errors import InputError
from finback.files.documents import Document, TokenIds, read_object
from finback.files.text import read_text
from finback.formats import tiktoken
from finback.formats.base import GenerationConfig, TokenizerConfig, TokenizerFiles
from finback.formats.source import Source, fetch_optional
from finback.options.sampling import SamplingParams
from finback.quant.encoding import BF16, FP16, FP32, Encoding

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class _Generation(Document, extra="allow"):
    do_sample: bool | None = None
    eos_token_id: TokenIds = Field(default_factory=list)


class _NamedTemplate(Document):
    name: str
    template: str


class _Templates(Document):
    chat_template: list[_NamedTemplate] = Field(default_factory=list)

    @field_validator("chat_template", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [{"name": "default", "template": given}]


def float_type(config: Mapping[str, Any]) -> Encoding:
    name = config.get("dtype") or config.get("torch_dtype")
    return next((each for each in (FP32, FP16) if each.numpy_name == name), BF16)


def read_generation(source: Source) -> GenerationConfig:
    path = fetch_optional(source, "generation_config.json")
    generation = _Generation.read(path)
    chosen: dict[str, Any] = {key: getattr(generation, key, None) for key in _SAMPLING_KEYS}
    if generation.do_sample is False or (generation.do_sample and chosen["temperature"] is None):
        chosen["temperature"] = float(generation.do_sample)
    try:
        sampling = SamplingParams(**chosen)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not generation.eos_token_id:
        generation = _Generation.read(fetch_optional(source, "config.json"))
    return GenerationConfig(sampling, frozenset(generation.eos_token_id))


def tokenizer_file(source: Source) -> str:
    """Returns the name of the vocabulary file: tokenizer.json, unless only tiktoken's exists."""
    has_only_ranks = "tokenizer.json" not in source.files and tiktoken.FILE in source.files
    return tiktoken.FILE if has_only_ranks else "tokenizer.json"


def read_tokenizer_files(source: Source) -> TokenizerFiles:
    [path] = source.fetch([name := tokenizer_file(source)])
    special = fetch_optional(source, "special_tokens_map.json")
    own = fetch_optional(source, "tokenizer_config.json")
    data, origin = read_object(special) | read_object(own), own or special
    config = TokenizerConfig.parse(data, origin)
    read = (
        tiktoken.reader(path, data, origin) if name == tiktoken.FILE else partial(read_text, path)
    )
    if file := fetch_optional(source, "chat_template.jinja"):
        template, origin = read_text(file), file
    else:
        named = {each.name: each.template for each in _Templates.parse(data, origin).chat_template}
        template = named.get("default", "")
    return TokenizerFiles(read, str(path), config, template or None, str(origin))
