"""Identifies a model and its settings, so that stored answers can be matched to them."""

import hashlib
import json
from pathlib import Path

from finback.formats.base import fingerprint
from finback.loading.model import Model

# Options that change a model's output. Threads, speculative decoding and the KV cache's size do
# not.
_OPTIONS = (
    *("load_format", "quantizer", "quant_block_size", "quant_asymmetric", "calibration"),
    *("calibration_tokens", "genai_overlay", "max_model_len", "moe_dispatch", "moe_combine"),
)
# Existing results files were hashed without these, and must remain resumable.
_UNHASHED = ("penalty_window", "max_tokens", "seed")
_FILES = ("*.safetensors", "*.onnx*", "*config.json", "tokenizer.json", "tiktoken.model")


def identity(model: Model) -> str:
    """Hashes a model's files, chat template and load options, without fetching its weights."""
    options = model.options
    chosen = {name: value for name, value in options.given().items() if name in _OPTIONS}
    cache = getattr(options, "eight_bit_cache", None)
    # Existing results files hash an FP8 KV cache as true, and a 16-bit one as false.
    parts = [
        _files(model),
        model.prompter.source,
        cache if cache == "int8" else bool(cache),
        chosen,
    ]
    if model.checkpoint.adapter_files:
        parts.append(fingerprint(model.checkpoint.adapter_files))
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _files(model: Model) -> str:
    """Returns a Hub model's commit, or the sizes and times of a local model's files."""
    origin = Path(model.checkpoint.tokenizer.origin)
    if model.checkpoint.format == "gguf" and "snapshots" not in origin.parts:
        generation = model.checkpoint.generation  # Ollama stores this outside the GGUF file
        sampling = {k: v for k, v in generation.sampling.given().items() if k not in _UNHASHED}
        settings = sampling, generation.stop, generation.system, *generation.examples
        return " ".join([fingerprint([origin]), *map(str, settings)])
    if (place := Path(model.checkpoint.name)).is_absolute():
        folder = place if place.is_dir() else place.parent
        return fingerprint(sorted(file for pattern in _FILES for file in folder.glob(pattern)))
    return next((path.name for path in origin.parents if path.parent.name == "snapshots"), "")
