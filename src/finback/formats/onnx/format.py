"""ONNX folders, GenAI's among them. The onnx package is imported only once one is read."""

from finback.formats.base import Checkpoint, Format, Selection
from finback.formats.onnx import variants
from finback.formats.source import Source


def _holds(source: Source, selection: Selection) -> bool:
    return bool(variants.find_variants(source.files, selection.within))


def _is_whole(source: Source, selection: Selection) -> bool:
    """A cache knows nothing of the variants that it lacks, so one of its own must plainly suit."""
    found = variants.find_variants(source.files, selection.within)
    return any(variant.suits(selection.device, selection.precision) for variant in found)


def _read(source: Source, selection: Selection) -> Checkpoint:
    from finback.formats.onnx.folder import read_folder

    found = variants.find_variants(source.files, selection.within)
    chosen = variants.choose(found, source.name, selection.device, selection.precision)
    lifting = selection.format != "onnx"
    return read_folder(source, chosen, lifting=lifting, overlay=selection.genai_overlay)


FORMAT = Format(_holds, _is_whole, _read, suffix=".onnx")
