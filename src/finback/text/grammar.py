"""Holding a reply to a JSON schema, a regular expression or a Lark grammar, by llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from finback.errors import InputError
from finback.params import SamplingParams
from finback.runners.base import Mask
from finback.text.tokenizer import Tokenizer

MOST_BYTES = 256 << 10  # of a grammar's source, with all its schemas
# With free white space, a model can pad its JSON for ever.
_COMPACT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

# llguidance's formats allow the year 0, any 29 February and a 60th second; Python's types do not.
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-..|02-([01].|2[0-8]))|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_REAL = {"date": f"^{_DATE}", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}...:..:[0-5]"}


class Vocabulary:
    """Slow to make, and good for any number of grammars. No text can spell a marker's token."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.tokens += [b""] * (size - tokenizer.size)
        self.special_token_ids = sorted({eos, *tokenizer.special, *tokenizer.marker_ids.values()})
        self.eos_token_id, self.bos_token_id, self._tokenizer = eos, None, tokenizer
        self.inner = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """With the attributes above, what llguidance asks of a tokenizer."""
        return self._tokenizer.encode(text.decode(errors="ignore"))


class Grammar:
    def __init__(self, vocabulary: Vocabulary, kind: str, source: str, what: str = "") -> None:
        """It is compiled here, on the caller's thread."""
        what = what or kind
        if len(source) > MOST_BYTES:
            raise InputError(f"The {what} is larger than {MOST_BYTES >> 10} KiB. Simplify it.")
        try:
            grammar = llguidance.grammar_from(kind, source)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The {what} is not valid: {error}") from None
        self._eos, self._tokenize = vocabulary.inner.eos_token, vocabulary.inner.greedy_tokenize
        self._matcher = llguidance.LLMatcher(vocabulary.inner, grammar, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()  # which finds one that allows nothing
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InputError(f"The {what} is not valid: {cause:.300}")

    def masks(self, drafts: Sequence[int]) -> list[Mask]:
        """For the next token, and then after each draft, as far as those are allowed."""
        masks = [self._mask()]
        for token in drafts:
            if token == self._eos or not masks[-1][token // 32] >> token % 32 & 1:
                break
            self._matcher.consume_token(token)
            masks.append(self._mask())
        self._matcher.rollback(len(masks) - 1)
        return masks

    def restart(self, text: str) -> bool:
        """Goes back to its start and takes the text. Returns whether all of that is allowed."""
        self._matcher.reset()
        tokens = self._tokenize(text)
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def advance(self, token: int) -> bool:
        """Whether this is the end token, which the mask allows once the text is whole."""
        self._matcher.consume_token(token)
        return token == self._eos

    def _mask(self) -> Mask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InputError(f"The grammar could not go on: {cause:.300}. Simplify it.")
        return mask


def lark_json(schema: Mapping[str, Any]) -> str:
    try:
        whole = {**_with_real_dates(schema), "x-guidance": _COMPACT}
        return f"%json {json.dumps(whole, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A schema must be plain JSON: {error}.") from None


def _with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_real_dates, schema))
    if not isinstance(schema, Mapping):
        return schema
    own = {k: v if k in ("const", "enum") else _with_real_dates(v) for k, v in schema.items()}
    if isinstance(kind := own.get("format"), str) and kind in _REAL:
        own["allOf"] = [*own.get("allOf", []), {"pattern": _REAL[kind]}]
    return own


def lark_format(params: SamplingParams) -> tuple[str, str] | None:
    """The form that the answer must have, if any: its option, and a Lark expression."""
    if (schema := params.json_schema) is not None:
        plain = schema if isinstance(schema, Mapping) else schema.model_json_schema()
        return "json_schema", lark_json(plain)
    if params.regex is not None:
        return "regex", f"/{llguidance.regex_to_lark(params.regex, '')}/"
    if params.choice is not None:
        return "choice", " | ".join(map(json.dumps, params.choice))
    return None
