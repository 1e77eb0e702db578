"""The file formats. Of several in one folder, the first here is read."""

from finback.formats import safetensors
from finback.formats.base import Checkpoint, Selection
from finback.formats.gguf import format as gguf
from finback.formats.onnx import format as onnx
from finback.formats.source import Source

FORMATS = {
    "safetensors": safetensors.FORMAT,
    "onnx": onnx.FORMAT,
    "gguf": gguf.FORMAT,
}


def read_checkpoint(source: Source, selection: Selection) -> Checkpoint:
    """Where no format has weights, the first one says what is missing."""
    names = sorted(FORMATS, key=lambda name: name != selection.format)
    held = (FORMATS[name] for name in names if FORMATS[name].holds(source, selection))
    return next(held, safetensors.FORMAT).read(source, selection)


def is_whole(source: Source, selection: Selection) -> bool:
    names = [selection.format] if selection.format else list(FORMATS)
    return any(FORMATS[name].is_whole(source, selection) for name in names)
