"""The graph that a runner would run, and the memory that it would take.

`finback plan` and the check before loading both ask here.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, get_args

from finback.checkpoint.base import Checkpoint, Weights
from finback.errors import FinbackError, InputError
from finback.models import deepseek, kv_cache, precision
from finback.models.family import build_graph
from finback.models.footprint import Footprint, footprint, held_whole
from finback.models.graph import Graph
from finback.models.precision import Recipe
from finback.models.sharding import Layout, shard
from finback.params import LoadOptions, Precision
from finback.quant.encoding import FP32, INT8, Encoding
from finback.storage import format_size


class Sized(NamedTuple):
    graph: Graph  # whole, even where `size` is that of one rank's share
    precision: str
    size: Footprint
    mtp: Graph | None = None
    weights: Weights | None = None  # if they had to be opened to tell

    @property
    def joined(self) -> Graph:
        """All that needs weights."""
        return self.graph.joined(self.mtp)


@dataclass(frozen=True)
class Sizer:
    checkpoint: Checkpoint
    options: LoadOptions
    torch: bool = False  # the runner, or else the native one
    gpu: bool = False

    @property
    def recipe(self) -> Recipe:
        """Unless the user has chosen, a quantised source loses as little more as can be."""
        if chosen := Recipe.chosen(self.options):
            return chosen
        quantized = self.checkpoint.config.scheme is not None
        if self.gpu or (self.torch and quantized):
            return Recipe(Encoding(self.checkpoint.floats))
        return Recipe(INT8) if quantized else Recipe()

    def sized(self, recipe: Recipe | None, weights: Weights | None = None) -> Sized:
        """With no weights, by what the config says of them. With no recipe, they are kept as they
        are stored."""
        config, mtp = self.checkpoint.config, None
        graph = build_graph(config)
        if recipe is None:
            weights = weights or self.checkpoint.weights(graph.shapes)
        graph = self._prepared(graph, recipe, weights)
        if self.options.method == "mtp" and config.deepseek:
            mtp = self._prepared(deepseek.build_mtp(config, config.deepseek), recipe, weights)
            graph, mtp = graph.with_states(), mtp.with_states()
        kinds = [*precision.minifloats_in(graph), str(recipe or precision.main_encoding(graph))]
        layout = Layout.of(self.options)
        share = shard(graph, 0, layout).joined(mtp and shard(mtp, 0, layout))
        rows = self.options.max_num_batched_tokens
        size = held_whole(share, rows) if self.torch else footprint(share)
        return Sized(graph, "+".join(kinds), size, mtp, weights)

    def fitting(
        self, recipe: Recipe | None, memory: int, advice: Callable[[Footprint], str] = lambda _: ""
    ) -> Sized:
        """Refuses before anything is downloaded, and again if the weights then say otherwise."""

        def checked(sized: Sized) -> Sized:
            if sized.size.fits(memory):
                return sized
            more = self.what_would_fit(memory) + advice(sized.size)
            raise too_large(
                self.checkpoint, sized.precision, sized.size, memory, more, gpu=self.gpu
            )

        sized = checked(self.sized(recipe))
        quantized = self.checkpoint.config.scheme and self.options.load_format != "dummy"
        depends = quantized or (self.options.fp8_cache and kv_cache.depends_on_weights(sized.graph))
        if depends and not sized.weights:
            return checked(self.sized(recipe, self.checkpoint.weights(sized.joined.shapes)))
        return sized

    def what_would_fit(self, memory: int) -> str:
        def fits(kind: Precision) -> bool:
            with suppress(InputError):  # its blocks may not split among the ranks
                return self.sized(Recipe(Encoding(kind))).size.fits(memory)
            return False

        options = list(filter(fits, get_args(Precision)))
        if options:
            return f"It would fit with -p {' or -p '.join(options)}."
        return "Free some memory, or pick a smaller model from `finback models list`."

    def _prepared(self, graph: Graph, recipe: Recipe | None, weights: Weights | None) -> Graph:
        if recipe is None:
            assert weights
            graph = precision.as_stored(graph, weights)
        else:
            graph = precision.with_precision(graph, recipe)
            kept = ["mxfp4", *["fp8"] * (self.torch and not recipe.encoding.quantized)]
            graph = precision.with_minifloats(graph, self._stored(weights), kept)
        if self.torch:
            graph = precision.with_one_output_layer(graph)
            floats = precision.float_encoding(graph) if self.gpu else FP32
            graph = precision.with_float_latents(graph, floats)
        return kv_cache.with_fp8_cache(graph, weights) if self.options.fp8_cache else graph

    def _stored(self, weights: Weights | None) -> Callable[[str], Encoding | None]:
        if weights and self.options.load_format != "dummy":
            return lambda name: weights[name].encoding
        scheme = self.checkpoint.config.scheme
        return scheme.encoding if scheme else lambda _: None


def too_large(
    checkpoint: Checkpoint,
    precision: str,
    size: Footprint,
    memory: int,
    advice: str,
    *,
    gpu: bool = False,
) -> FinbackError:
    return FinbackError(
        f"{checkpoint.name} needs {format_size(size.least_memory)} of {'GPU ' * gpu}memory "
        f"in {precision}, but only {format_size(memory)} is available. {advice}"
    )
