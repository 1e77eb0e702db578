"""Reads how an embedding model in a GGUF file pools its hidden states."""

from finback.errors import InputError
from finback.formats.gguf.container import Header, Keys
from finback.formats.pooling import Pooling

_NONE, _LAST = 0, 3  # of llama.cpp's pooling types


def read_pooling(header: Header) -> Pooling | None:
    """Returns an embedding model's pooling settings, or None for a model that generates text."""
    own = Keys(header, Keys(header).get("general.architecture", str, "") + ".")
    if (kind := own.get("pooling_type", int, _NONE)) == _NONE:
        return None
    if kind != _LAST or not own.get("attention.causal", bool, True):
        raise InputError(
            f"{header.origin} is an encoder or a reranker, and those do not run from GGUF. "
            "Use an encoder's ONNX version, as in `finback models pull nomic-embed-text`."
        )
    keys = Keys(header, "tokenizer.ggml.")
    before, after = (
        (keys.get(f"{end}_token_id", int),) if keys.get(f"add_{end}_token", bool, False) else ()
        for end in ("bos", "eos")
    )
    return Pooling("last", wrapping=(before, after))
