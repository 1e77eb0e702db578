"""The Python API: opens a model, owns its engine, and turns messages into requests."""

from finback.api.embedder import Embedder
from finback.api.llm import LLM
from finback.api.stream import Stream

__all__ = ["LLM", "Embedder", "Stream"]
