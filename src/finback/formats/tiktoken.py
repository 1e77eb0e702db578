"""Converts Kimi's tiktoken.model into a tokenizer.json.

The file holds only the tokens' ranks. The special tokens are in tokenizer_config.json. The regex
that splits words is in the model's remote code, which Finback never runs, so only a model whose
regex is known here can be read.
"""

from base64 import b64decode
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from finback.errors import InputError
from finback.files.documents import Document
from finback.files.text import read_text
from finback.formats import bpe

FILE = "tiktoken.model"

_KIMI_MARKER = "<|im_middle|>"
_RESERVED = 256  # special-token ids that follow the ranks, whether the config names them or not


class _Added(Document):
    content: str
    special: bool = True


class _Markers(Document):
    added_tokens_decoder: dict[str, _Added] = Field(default_factory=dict)


def reader(path: Path, config: Mapping[str, Any], origin: Path | None) -> Callable[[], str]:
    markers = _Markers.parse(config, origin).added_tokens_decoder
    if all(each.content != _KIMI_MARKER for each in markers.values()):
        raise InputError(
            f"{path} does not say how it splits words, and its tokenizer_config.json is not "
            "Kimi's, whose rule Finback knows. Add the model's tokenizer.json."
        )
    return partial(_definition, path, markers)


def read_ranks(path: Path) -> dict[str, int]:
    """Returns each token of a tiktoken file, in GPT-2's byte alphabet, with its rank."""
    lines, damaged = read_text(path).splitlines(), f"{path} is damaged. Fetch it again."
    try:
        ranks = {
            b64decode(token, validate=True).decode("latin-1").translate(bpe.SPELLING): int(rank)
            for token, rank in map(str.split, filter(None, lines))
        }
    except ValueError:
        raise InputError(damaged) from None
    if list(ranks.values()) != [*range(len(ranks))] or not ranks.keys() >= {*bpe.SPELLING.values()}:
        raise InputError(damaged)
    return ranks


def _definition(path: Path, markers: Mapping[str, _Added]) -> str:
    ranks = read_ranks(path)
    reserved = {
        str(index): _Added(content=f"<|reserved_token_{index}|>")
        for index in range(len(ranks), len(ranks) + _RESERVED)
    }
    if strays := markers.keys() - reserved.keys():
        raise InputError(
            f"{path} has no room for the token {min(strays):.20} of tokenizer_config.json. "
            "Check that the two belong together."
        )
    added = [
        bpe.added_token(int(index), token.content, special=token.special)
        for index, token in {**reserved, **markers}.items()
    ]
    rules = bpe.byte_level([bpe.KIMI_WORDS], bpe.merges_of(ranks, ranks), whole_words=True)
    return bpe.definition(ranks | {each["content"]: each["id"] for each in added}, added, rules)
