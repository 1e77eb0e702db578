"""Builds the tokenizer.json of a BPE tokenizer, for file formats that store only a vocabulary."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# GPT-2's byte alphabet: a printable byte is itself, and the others count up from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_LONGEST = 256  # limit on a merge's left part, so that one huge token cannot stall loading
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def _cased_words(letters: str, after_signs: str) -> str:
    """Returns an o200k-style regex, which starts a new word at each capital letter.

    `letters` restricts the character classes of both upper and lower case.
    """
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{letters}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return (
        rf"{lead}{upper}*{lower}+{ENDINGS}?|{lead}{upper}+{lower}*{ENDINGS}?|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{SPACES}"
    )


O200K_WORDS = _cased_words("", r"\r\n/")
KIMI_WORDS = r"\p{Han}+|" + _cased_words(r"&&[^\p{Han}]", r"\r\n")


def merges_of(ranked: Iterable[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Derives BPE merges from a vocabulary, in the order of `ranked` (best token first).

    tiktoken and SentencePiece list no merges: they merge whichever pair makes the best token.
    Listing every way to make each token, best token first, makes BPE do the same.
    """
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, min(len(token), _LONGEST))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def byte_level(
    patterns: Sequence[str], merges: Sequence[Any], *, whole_words: bool
) -> dict[str, Any]:
    """Returns the parts of a tokenizer.json for byte-level BPE that splits words by `patterns`.

    With `whole_words`, a word that is itself a token is used without merging its bytes.
    """
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": merges, "ignore_merges": whole_words},
    }


def added_token(index: int, content: str, *, special: bool, rstrip: bool = False) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return {"id": index, "content": content, "special": special, "rstrip": rstrip, **flags}


def definition(
    vocabulary: Mapping[str, int], added: Sequence[Mapping[str, Any]], rules: dict[str, Any]
) -> str:
    model = rules["model"] | {"type": "BPE", "vocab": vocabulary}
    document = {"version": "1.0", "added_tokens": added, **rules, "model": model}
    return json.dumps(document, ensure_ascii=False)
