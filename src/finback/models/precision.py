"""Choosing an encoding for each weight of a finished graph."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

from finback.checkpoint.base import Weights
from finback.errors import InputError
from finback.models.footprint import kv_bytes
from finback.models.graph import Embed, Experts, Graph, LatentAttention, Linear, Node, Param
from finback.params import ModelOptions, Quantizer
from finback.quant.encoding import BF16, FP16, FP32, INT4, INT8, Encoding

# Small under grouped attention, and the cause of over a quarter of what 4 bits lose.
_SENSITIVE = ("k_proj", "v_proj", "kv_a_proj_with_mqa")


@dataclass(frozen=True)
class Recipe:
    encoding: Encoding = INT4
    quantizer: Quantizer = "search"

    @classmethod
    def of(cls, options: ModelOptions) -> Self:
        block, symmetric = options.quant_block_size or Encoding.block, not options.quant_asymmetric
        quantizer = options.quantizer or ("gptq" if options.calibration else "search")
        recipe = cls(Encoding(options.precision or "int4", block, symmetric), quantizer)
        if options.calibration and quantizer != "gptq":
            raise InputError(f"{quantizer} takes no calibration text. Use --quantizer gptq.")
        if not recipe.encoding.quantized and recipe != cls(Encoding(recipe.encoding.precision)):
            raise InputError(
                f"{options.precision} is not quantised, so a quantiser's options do not apply. "
                "Drop them, or use -p int4 or -p int8."
            )
        return recipe

    @classmethod
    def chosen(cls, options: ModelOptions) -> Self | None:
        """None where the user has left it all to the runner."""
        recipe = cls.of(options)
        return recipe if options.precision or options.quantizer or recipe != cls() else None

    def __str__(self) -> str:
        return f"{self.encoding}{'' if self.quantizer == 'search' else '-' + self.quantizer}"


def with_precision(graph: Graph, recipe: Recipe) -> Graph:
    """rtn treats all products alike, as the published folders do; the others spare some."""
    encoding = careful = table = recipe.encoding
    if recipe.quantizer == "rtn":
        table = FP16
    elif encoding.quantized:
        table, careful = INT8, INT8 if encoding.bits == 4 else encoding

    def choose(node: Node) -> Node:
        if isinstance(node, Embed):
            return replace(node, table=_encoded(node.table, table))
        if isinstance(node, LatentAttention):
            return replace(node, up=_encoded(node.up, careful))
        if isinstance(node, Experts):
            return _with_matrices(node, lambda _: encoding)
        if not isinstance(node, Linear):
            return node
        if node.out.name.endswith(_SENSITIVE):
            return replace(node, weight=_encoded(node.weight, careful))
        refined = node.out == graph.outputs.get("logits") and careful != encoding
        finer = _encoded(node.weight, careful) if refined else None
        return replace(node, weight=_encoded(node.weight, encoding), finer=finer)

    return graph.rewritten(choose)


def with_minifloats(
    graph: Graph, stored: Callable[[str], Encoding | None], kept: Collection[str]
) -> Graph:
    """Matrices that are stored in one of the `kept` precisions stay so.

    Not latent attention's, half of which is used transposed, across its blocks.
    """

    def keep(param: Param) -> Encoding:
        encoding = stored(param.name)
        return encoding if encoding and encoding.precision in kept else param.encoding

    def choose(node: Node) -> Node:
        if isinstance(node, Linear) and (encoding := keep(node.weight)).minifloat:
            return replace(node, weight=_encoded(node.weight, encoding), finer=None)
        return _with_matrices(node, keep) if isinstance(node, Experts) else node

    return graph.rewritten(choose)


def minifloats_in(graph: Graph) -> list[str]:
    encodings = {param.encoding for node in graph.nodes for param in node.matrices}
    return sorted(
        {encoding.precision for encoding in encodings if encoding.minifloat}, reverse=True
    )


def as_stored(graph: Graph, weights: Weights) -> Graph:
    """Each matrix keeps its encoding, so nothing is rounded again."""

    def choose(node: Node) -> Node:
        if isinstance(node, Linear):
            return replace(node, weight=_encoded(node.weight, weights[node.weight.name].encoding))
        if isinstance(node, Embed):
            stored = weights[node.table.name].encoding
            # A table is floats or plain int8, and fp32 holds any other form exactly.
            held = stored if stored == INT8 or not stored.quantized else FP32
            return replace(node, table=_encoded(node.table, held))
        return node

    return graph.rewritten(choose)


def with_one_output_layer(graph: Graph) -> Graph:
    """Only its finer copy. On a GPU, finding the best rows costs as much as the bytes it saves."""

    def choose(node: Node) -> Node:
        if isinstance(node, Linear) and node.finer:
            return replace(node, weight=node.finer, finer=None)
        return node

    return graph.rewritten(choose)


def with_float_latents(graph: Graph, floats: Encoding) -> Graph:
    """For a runner that holds latent attention's matrix in floats, where rounding saves nothing."""

    def choose(node: Node) -> Node:
        if isinstance(node, LatentAttention):
            return replace(node, up=_encoded(node.up, floats))
        return node

    return graph.rewritten(choose)


def float_encoding(graph: Graph) -> Encoding:
    """That of activations and the cache. FP8 and MXFP4 matrices have no say: they keep their
    encoding at any precision."""
    if kv_bytes(graph) == 4:
        return FP32
    products = (node.weight.encoding for node in graph.of_kind(Linear))
    votes = [encoding for encoding in products if not encoding.minifloat]
    votes += [node.table.encoding for node in graph.of_kind(Embed)]
    return BF16 if Counter(votes).most_common(1)[0][0] == BF16 else FP16


def main_encoding(graph: Graph) -> Encoding:
    """That of the most products."""
    return Counter(node.weight.encoding for node in graph.of_kind(Linear)).most_common(1)[0][0]


def _with_matrices(node: Experts, choose: Callable[[Param], Encoding]) -> Experts:
    fixed = (node.router, node.bias)
    return node.with_params(lambda p: p if p in fixed else _encoded(p, choose(p)))


def _encoded(param: Param, encoding: Encoding) -> Param:
    return Param(param.name, param.shape, encoding, param.part)
