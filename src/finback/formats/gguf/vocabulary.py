"""From a GGUF file's vocabulary to a tokenizer.json."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from finback.errors import InputError
from finback.formats import bpe
from finback.formats.base import TokenizerConfig, TokenizerFiles
from finback.formats.gguf.config import Keys
from finback.formats.gguf.container import Header, Strings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + bpe.SPACES,
)


def _words(digits: str) -> str:
    return (
        rf"{bpe.ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{bpe.SPACES}"
    )


class _Splitting(NamedTuple):
    patterns: Sequence[str]
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    nfc: bool = False
    adds_bos: bool = False  # unless the file says
    lists_merges: bool = True  # or they follow from the order of the tokens


_QWEN2 = _Splitting([_words("")], nfc=True)
_LLAMA3 = _Splitting([_words("{1,3}")], whole_words=True, adds_bos=True)
# By tokenizer.ggml.pre, since a file stores no pattern.
_SPLITTINGS = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "glm4"), _LLAMA3._replace(adds_bos=False)),
    "dbrx": _Splitting(_LLAMA3.patterns),  # also Phi-4's
    "gpt-4o": _Splitting([bpe.O200K_WORDS], whole_words=True),  # gpt-oss's and Phi-4-mini's
    "kimi-k2": _Splitting([bpe.KIMI_WORDS], whole_words=True, lists_merges=False),
    "deepseek-v3": _Splitting(_V3),
    "smollm": _Splitting([r"\p{N}", _GPT2]),
    "gpt-2": _Splitting([_GPT2]),
}
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # of Phi-3's markers


def read_tokenizer(header: Header) -> TokenizerFiles:
    keys = Keys(header, "tokenizer.ggml.")
    tokens, kind = keys.get("tokens", Strings), keys.get("model", str)
    if kind not in ("gpt2", "llama"):
        raise InputError(
            f"{header.origin} has a tokenizer of the kind {kind!r:.60}, which is not supported."
        )
    splitting = _splitting(header, tokens.count) if kind == "gpt2" else None
    ids = {f"{n}_token": keys.get(f"{n}_token_id", int, -1) for n in ("bos", "eos")}
    named: dict[str, Any] = {n: tokens.at(i) for n, i in ids.items() if 0 <= i < tokens.count}
    adds_bos = keys.get("add_bos_token", bool, splitting.adds_bos if splitting else True)
    is_phi3 = Keys(header).get("general.architecture", str, "") == "phi3"
    return TokenizerFiles(
        partial(_definition, keys, splitting, strips=is_phi3 and kind == "llama"),
        header.origin,
        TokenizerConfig(**named, add_bos_token=adds_bos),
        Keys(header).get("tokenizer.chat_template", str, "") or None,
        header.origin,
    )


def end_tokens(header: Header) -> frozenset[int]:
    keys = Keys(header, "tokenizer.ggml.")
    ids = (keys.get(f"{name}_token_id", int, -1) for name in ("eos", "eot", "eom"))
    return frozenset(token for token in ids if token >= 0)


def _splitting(header: Header, size: int) -> _Splitting:
    keys = Keys(header)
    name = keys.get("tokenizer.ggml.pre", str, "default")
    if name == "default":  # as in Ollama's early files
        is_qwen = keys.get("general.architecture", str).startswith("qwen")
        name = "qwen2" if is_qwen else "llama-bpe" if size == 128256 else name
    if name not in _SPLITTINGS:
        raise InputError(
            f"{header.origin} splits words by the rule {name!r:.60}, which Finback does not know. "
            "Open the model's safetensors, which come with their tokenizer."
        )
    return _SPLITTINGS[name]


def _definition(keys: Keys, splitting: _Splitting | None, *, strips: bool) -> str:
    """With `strips`, a marker takes the white space after it, which no file records."""
    tokens = keys.get("tokens", Strings).decode()
    types = _numbers(keys, "token_type", len(tokens), _NORMAL)
    while tokens and types[len(tokens) - 1] == _UNUSED:  # the output layer's padding
        tokens.pop()
    vocabulary = {token: index for index, token in enumerate(tokens)}
    added = [
        bpe.added_token(
            index,
            tokens[index],
            special=bool(types[index] != _USER_DEFINED),
            rstrip=strips and tokens[index] not in _KEEP_SPACE,
        )
        for index in np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    ]
    if splitting is None:
        return bpe.definition(vocabulary, added, _sentencepiece(keys, vocabulary))
    merges = (
        keys.get("merges", Strings).decode()
        if splitting.lists_merges
        else bpe.merges_of(tokens, vocabulary)
    )
    rules = bpe.byte_level(splitting.patterns, merges, whole_words=splitting.whole_words)
    if keys.get("normalizer.nfc", bool, splitting.nfc):
        rules["normalizer"] = {"type": "NFC"}
    return bpe.definition(vocabulary, added, rules)


def _sentencepiece(keys: Keys, vocabulary: dict[str, int]) -> dict[str, Any]:
    scores = _numbers(keys, "scores", keys.get("tokens", Strings).count, 0).tolist()
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    prefix = keys.get("add_space_prefix", bool, True)
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": int(prefix), "stop": 0}
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁" * prefix}, spaces],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {"merges": bpe.merges_of(ranked, vocabulary), "byte_fallback": True},
    }


def _numbers(keys: Keys, name: str, count: int, default: int) -> np.ndarray:
    if len(numbers := keys.get(name, np.ndarray, np.full(count, default))) != count:
        raise InputError(
            f"{keys.origin}: tokenizer.ggml.{name} does not fit its tokens. Fetch it again."
        )
    return numbers
