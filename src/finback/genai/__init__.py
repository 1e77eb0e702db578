"""onnxruntime_genai's classes for text, on Finback's engine: `import finback.genai as og`."""

import logging

from finback.genai.generator import Generator, GeneratorParams
from finback.genai.model import Config, Model
from finback.genai.tokenizer import Tokenizer, TokenizerStream
from finback.runners.onnxruntime.providers import is_installed

__all__ = [
    "Config",
    "Generator",
    "GeneratorParams",
    "Model",
    "Tokenizer",
    "TokenizerStream",
    "is_cuda_available",
    "is_dml_available",
    "is_qnn_available",
    "set_log_options",
]


def is_cuda_available() -> bool:
    return is_installed("cuda")


def is_dml_available() -> bool:
    return is_installed("dml")


def is_qnn_available() -> bool:
    return is_installed("qnn")


def set_log_options(*, enabled: bool = False, **_: object) -> None:
    """Finback has no finer switches than its logger's level."""
    logging.getLogger("finback").setLevel(logging.DEBUG if enabled else logging.NOTSET)
