"""The options of a model and of a request, declared once for Python, the shell and HTTP."""

from finback.options.building import BuildOptions
from finback.options.loading import LoadOptions, ModelOptions
from finback.options.sampling import SamplingParams
from finback.options.serving import ServeOptions

__all__ = ["BuildOptions", "LoadOptions", "ModelOptions", "SamplingParams", "ServeOptions"]
