"""ONNX folders, GenAI's among them. The onnx package is imported only once one is read."""

from finback.formats.base import Checkpoint, Selection
from finback.formats.onnx import variants
from finback.formats.source import Source


def holds(source: Source, selection: Selection) -> bool:
    return bool(variants.find_variants(source.files, selection.within))


def is_whole(source: Source, selection: Selection) -> bool:
    """A cache knows nothing of the variants that it lacks, so one of its own must plainly suit."""
    found = variants.find_variants(source.files, selection.within)
    return any(variant.suits(selection.device, selection.precision) for variant in found)


def read(source: Source, selection: Selection) -> Checkpoint:
    from finback.formats.onnx.folder import read_folder

    found = variants.find_variants(source.files, selection.within)
    chosen = variants.choose(found, source.name, selection.device, selection.precision)
    lifting = selection.format != "onnx"
    return read_folder(source, chosen, lifting=lifting, overlay=selection.genai_overlay)
