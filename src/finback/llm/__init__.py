"""The Python API: opens a model, owns its engine, and turns messages into requests."""

from finback.llm.llm import LLM
from finback.llm.stream import Stream

__all__ = ["LLM", "Stream"]
