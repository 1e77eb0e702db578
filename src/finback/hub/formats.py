"""The list of file formats. Reading one also applies the hooks of the model's family."""

from dataclasses import replace

from finback.formats import encoder, safetensors
from finback.formats.base import Checkpoint, Format, Selection
from finback.formats.gguf import model as gguf
from finback.formats.gguf.pooling import read_pooling
from finback.formats.onnx import format as onnx
from finback.formats.source import Source
from finback.models.registry import from_gguf, with_family


def read_safetensors(source: Source, selection: Selection) -> Checkpoint:
    return with_family(safetensors.read(source, selection))


def read_gguf(source: Source, selection: Selection) -> Checkpoint:
    pooling = read_pooling((file := gguf.GgufModel(source, selection)).header)
    return replace(from_gguf(file), pooling=pooling)


# If a folder holds several formats, the first one here is read.
FORMATS = {
    "encoder": Format(encoder.holds, encoder.is_whole, encoder.read),
    "safetensors": Format(safetensors.holds, safetensors.is_whole, read_safetensors),
    "onnx": Format(onnx.holds, onnx.is_whole, onnx.read, suffix=".onnx"),
    "gguf": Format(gguf.holds, gguf.is_whole, read_gguf, suffix=".gguf"),
}


def read_checkpoint(source: Source, selection: Selection) -> Checkpoint:
    """Reads a checkpoint from `source`, in the first file format that is found there.

    The selected format is tried first. If none is found, the error says what the source lacks.
    """
    names = sorted(FORMATS, key=lambda name: name != selection.format)
    held = (FORMATS[name] for name in names if FORMATS[name].holds(source, selection))
    return next(held, FORMATS["safetensors"]).read(source, selection)


def is_whole(source: Source, selection: Selection) -> bool:
    names = [selection.format] if selection.format else list(FORMATS)
    return any(FORMATS[name].is_whole(source, selection) for name in names)
