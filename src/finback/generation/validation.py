"""Checks token ids against a model's vocabulary, and prompts against its context."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from finback.errors import InputError, PromptTooLongError


def checked_token_ids(tokens: Iterable[Any], vocab_size: int, what: str) -> list[int]:
    """Returns the ids as plain integers. `what` names them in the error."""
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise InputError(f"{what} must be a list of token ids, not {tokens!r:.60}.")
    tokens = list(tokens)
    for token in tokens:
        is_integer = type(token) is int or isinstance(token, Integral)
        if not (is_integer and 0 <= int(token) < vocab_size):
            raise InputError(
                f"{what} holds {token!r:.60}, but ids run from 0 to {vocab_size - 1}.",
                what if what.isidentifier() else None,
            )
    return [int(token) for token in tokens]


def check_prompt_length(length: int, limit: int, context: int, max_tokenized: int) -> None:
    """Refuses an empty prompt, and one of more than `limit` tokens."""
    if not length:
        raise InputError("The prompt is empty. Give it at least one token.")
    if length > limit:
        # Clients such as LiteLLM know the error by OpenAI's opening words.
        error = PromptTooLongError(
            f"This model's maximum context length is {context} tokens. The prompt has "
            f"{format_length(length, max_tokenized)} tokens, but the context of {context} has room "
            f"for {limit}. Shorten it, or keep its end with truncate_prompt_tokens."
        )
        error.length, error.limit = length, limit
        raise error


def format_length(length: int, max_tokenized: int) -> str:
    """Formats a prompt's length, which is unknown if tokenizing stopped at `max_tokenized`."""
    return str(length) if length <= max_tokenized else f"over {max_tokenized}"
