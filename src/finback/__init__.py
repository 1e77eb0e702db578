"""Finback: a fast, dependable engine for DeepSeek-R1 and its distills."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from finback.errors import FinbackError, InputError

if TYPE_CHECKING:
    from finback.llm import LLM, Stream
    from finback.llm.building import build
    from finback.params import SamplingParams
    from finback.text.reply import Delta, Reply

__all__ = [
    "LLM",
    "Delta",
    "FinbackError",
    "InputError",
    "Reply",
    "SamplingParams",
    "Stream",
    "build",
]

_LAZY = {
    "SamplingParams": "finback.params",
    "build": "finback.llm.building",
    "LLM": "finback.llm",
    "Stream": "finback.llm",
    "Delta": "finback.text.reply",
    "Reply": "finback.text.reply",
}


def __getattr__(name: str) -> Any:
    # Most of these pull in NumPy and the tokenizer, which `finback --help` should not wait for.
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'finback' has no attribute {name!r}")
