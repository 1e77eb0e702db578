"""Holding a reply to a JSON schema, a regular expression or a Lark grammar, by llguidance."""

from collections.abc import Sequence

import llguidance
import numpy as np

from finback.errors import InputError
from finback.runners.base import Mask


class Vocabulary:
    """Slow to make, and good for any number of grammars."""

    def __init__(self, definition: str, size: int, eos: int) -> None:
        self.inner = llguidance.LLTokenizer(definition, n_vocab=size, eos_token=eos)


class Grammar:
    constrains = True

    def __init__(self, vocabulary: Vocabulary, kind: str, source: str) -> None:
        try:
            grammar = llguidance.grammar_from(kind, source)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The {kind} is not valid: {error}") from None
        self._eos = vocabulary.inner.eos_token
        self._matcher = llguidance.LLMatcher(vocabulary.inner, grammar, log_level=0)
        if self._matcher.is_error():
            raise InputError(f"The {kind} is not valid: {self._matcher.get_error()}")

    def mask(self) -> Mask:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def masks(self, drafts: Sequence[int]) -> list[Mask]:
        """For the next token, and then after each draft, as far as those are allowed."""
        masks = [self.mask()]
        for token in drafts[: self._matcher.validate_tokens(list(drafts))] if drafts else ():
            if token == self._eos:
                break
            self._matcher.consume_token(token)
            masks.append(self.mask())
        self._matcher.rollback(len(masks) - 1)
        return masks

    def advance(self, token: int) -> bool:
        """The reply ends by its own end token, which the mask allows once the text is whole."""
        self._matcher.consume_token(token)
        return False
