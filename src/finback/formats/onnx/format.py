"""The entry points of the ONNX format. They import the onnx package only to read a model."""

from finback.formats.base import Checkpoint, Selection
from finback.formats.onnx import variants
from finback.formats.source import Source


def holds(source: Source, selection: Selection) -> bool:
    return bool(variants.find_variants(source.files, selection.within))


def is_whole(source: Source, selection: Selection) -> bool:
    """Whether `source` holds an ONNX variant that suits the selected device and precision.

    If a cached source does, the Hub need not be asked for other variants.
    """
    found = variants.find_variants(source.files, selection.within)
    return any(variant.suits(selection.device, selection.precision) for variant in found)


def read(source: Source, selection: Selection) -> Checkpoint:
    from finback.formats.onnx.folder import read_folder

    found = variants.find_variants(source.files, selection.within)
    chosen = variants.choose(found, source.name, selection.device, selection.precision)
    lifting = selection.format != "onnx"
    return read_folder(source, chosen, lifting=lifting, overlay=selection.genai_overlay)
