"""The options of a model and of a request, declared once for Python, the shell and HTTP."""

from finback.params.building import BuildOptions
from finback.params.loading import Device, LoadOptions, Method, ModelOptions, Precision, Quantizer
from finback.params.rules import FLAG, NAMES, TEXT, Options, integer, number, one_of, option
from finback.params.sampling import SamplingParams, Think
from finback.params.serving import ServeOptions

__all__ = [
    "FLAG",
    "NAMES",
    "TEXT",
    "BuildOptions",
    "Device",
    "LoadOptions",
    "Method",
    "ModelOptions",
    "Options",
    "Precision",
    "Quantizer",
    "SamplingParams",
    "ServeOptions",
    "Think",
    "integer",
    "number",
    "one_of",
    "option",
]
