"""Choosing an encoding for each weight of a finished graph."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

from finback.errors import InputError
from finback.graph.footprint import kv_bytes
from finback.graph.graph import Graph
from finback.graph.ops import Add, Embed, Experts, LatentAttention, Linear, Node, Param
from finback.options import ModelOptions
from finback.options.loading import Quantizer
from finback.quant.encoding import BF16, FP16, FP32, USUAL_BLOCK, Encoding
from finback.quant.integer import INT4, INT8, Integer
from finback.quant.lookup import LOOKUP
from finback.quant.records import RecordType
from finback.quant.registry import ENCODINGS
from finback.quant.small_floats import SmallFloat
from finback.quant.stepped import STEPPED, SUPERBLOCK

PORTABLE_BITS = (4, 8)  # what MatMulNBits and the GPU kernels hold


@dataclass(frozen=True)
class Recipe:
    """What -p and the quantiser's options ask for."""

    encoding: Encoding = INT4
    quantizer: Quantizer = "search"

    @classmethod
    def of(cls, options: ModelOptions) -> Self:
        block, symmetric = options.quant_block_size or USUAL_BLOCK, not options.quant_asymmetric
        quantizer = options.quantizer or ("gptq" if options.calibration else None)
        if options.calibration and quantizer != "gptq":
            raise InputError(f"{quantizer} takes no calibration text. Use --quantizer gptq.")
        if isinstance(encoding := ENCODINGS[options.precision or "int4"], Integer):
            if not symmetric and encoding.bits not in PORTABLE_BITS:
                raise InputError(f"{encoding} has no zero points. Use -p int4, or drop them.")
            encoding = replace(encoding, block=block, symmetric=symmetric)
        elif (block, symmetric, quantizer or "search") != (USUAL_BLOCK, True, "search"):
            raise InputError(
                f"{options.precision} is not quantised, so a quantiser's options do not apply. "
                "Drop them, or use -p int4 or -p int8."
            )
        if quantizer == "lookup" and encoding != INT4:
            raise InputError("lookup is a form of int4, in symmetric blocks of 32. Use -p int4.")
        return cls(encoding, quantizer) if quantizer else cls.usual(encoding)

    @classmethod
    def usual(cls, encoding: Encoding = INT4) -> Self:
        return cls(encoding, "imatrix" if encoding.bits < 8 else "search")

    @classmethod
    def chosen(cls, options: ModelOptions) -> Self | None:
        """None where the user has left it all to the runner."""
        recipe = cls.of(options)
        return recipe if options.precision or options.quantizer or recipe != cls.usual() else None

    @property
    def calibrates(self) -> bool:
        return self.quantizer in ("imatrix", "gptq")

    def __str__(self) -> str:
        return f"{self.encoding}{'' if self.quantizer == 'search' else '-' + self.quantizer}"


def with_precision(graph: Graph, recipe: Recipe, widths: Collection[int] = PORTABLE_BITS) -> Graph:
    """rtn treats all matrices alike, as published folders do. The others give some more bits, of
    the `widths` that the runner has."""
    encoding = table = sensitive = finer = outgoing = recipe.encoding
    if recipe.quantizer == "lookup":
        encoding = outgoing = LOOKUP
    if recipe.quantizer == "rtn":
        table = FP16
    elif encoding.quantized:
        table = INT8
        if encoding.bits < 8:
            finer, least = INT8, 4 if encoding.bits < 4 else 6
            wider = min(bits for bits in widths if bits >= least)
            sensitive = Integer(wider) if recipe.calibrates else INT8
            # What goes into the residual stream or the logits is worth a fourth bit.
            outgoing = INT4 if encoding.bits < 4 else encoding
    logits = graph.outputs.get("logits")
    outputs = {logits, *(value for node in graph.of_kind(Add) for value in node.inputs)}

    def choose(node: Node) -> Node:
        if isinstance(node, Embed):
            return replace(node, table=_encoded(node.table, table))
        if not isinstance(node, Linear):
            return _with_matrices(node, lambda _: encoding if isinstance(node, Experts) else finer)
        own = sensitive if node.sensitive else outgoing if node.out in outputs else encoding
        second = _encoded(node.weight, finer) if node.out == logits and finer != own else None
        return replace(node, weight=_encoded(node.weight, own), finer=second)

    return graph.rewritten(choose)


def with_small_floats(
    graph: Graph, stored: Callable[[str], Encoding | None], kept: type[SmallFloat]
) -> Graph:
    """Matrices that are stored in a `kept` encoding stay so.

    Not latent attention's, half of which is used transposed, across its blocks.
    """

    def keep(param: Param) -> Encoding:
        encoding = stored(param.name)
        return encoding if isinstance(encoding, kept) else param.encoding

    def choose(node: Node) -> Node:
        if isinstance(node, Linear) and isinstance(encoding := keep(node.weight), SmallFloat):
            return replace(node, weight=_encoded(node.weight, encoding), finer=None)
        return _with_matrices(node, keep) if isinstance(node, Experts) else node

    return graph.rewritten(choose)


def with_stepped_int4(graph: Graph) -> Graph:
    """Each int4 linear whose rows are whole superblocks takes the stepped encoding."""

    def choose(node: Node) -> Node:
        if not isinstance(node, Linear) or node.weight.encoding != INT4:
            return node
        fits = node.weight.shape[1] % SUPERBLOCK == 0
        return replace(node, weight=_encoded(node.weight, STEPPED)) if fits else node

    return graph.rewritten(choose)


def small_floats_in(graph: Graph) -> list[str]:
    encodings = {param.encoding for node in graph.nodes for param in node.matrices}
    return sorted(
        {encoding.precision for encoding in encodings if isinstance(encoding, SmallFloat)},
        reverse=True,
    )


def as_stored(graph: Graph, stored: Callable[[str], Encoding | None]) -> Graph:
    """Each matrix keeps its encoding, so nothing is rounded again."""

    def choose(node: Node) -> Node:
        if isinstance(node, LatentAttention):
            keys, values = (stored(f"{node.up.name}:{half}") for half in ("keys", "values"))
            node = replace(node, halves=(keys, values))
        if not isinstance(node, Embed):
            return _with_matrices(node, lambda param: stored(param.name) or FP32)
        # A table is floats, records or plain int8, and fp32 holds any other form exactly.
        own = stored(node.table.name) or FP32
        fits = own == INT8 or not own.quantized or isinstance(own, RecordType)
        return replace(node, table=_encoded(node.table, own if fits else FP32))

    return graph.rewritten(choose)


def without_records(graph: Graph) -> Graph:
    """For a runner with no kernels for them: the same codes where it can hold those, else int8."""

    def plain(param: Param) -> Param:
        if not isinstance(param.encoding, RecordType):
            return param
        is_table = any(param.name == node.table.name for node in tables)
        return _encoded(param, INT8 if is_table else param.encoding.plain or INT8)

    tables = list(graph.of_kind(Embed))
    return graph.rewritten(lambda node: node.with_params(plain))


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
            return replace(node, up=_encoded(node.up, floats), halves=(None, None))
        return node

    return graph.rewritten(choose)


def float_encoding(graph: Graph) -> Encoding:
    """That of activations and the cache. FP8 and MXFP4 matrices have no say: they keep their
    encoding at any precision."""
    if kv_bytes(graph) == 4:
        return FP32
    matrices = (node.weight.encoding for node in graph.of_kind(Linear))
    votes = [encoding for encoding in matrices if not isinstance(encoding, SmallFloat)]
    votes += [node.table.encoding for node in graph.of_kind(Embed)]
    return BF16 if Counter(votes).most_common(1)[0][0] == BF16 else FP16


def main_encoding(graph: Graph) -> Encoding:
    """The commonest among the linears."""
    return Counter(node.weight.encoding for node in graph.of_kind(Linear)).most_common(1)[0][0]


def _with_matrices(node: Node, choose: Callable[[Param], Encoding]) -> Node:
    matrices = {param.name for param in node.matrices}
    return node.with_params(lambda p: _encoded(p, choose(p)) if p.name in matrices else p)


def _encoded(param: Param, encoding: Encoding) -> Param:
    return Param(param.name, param.shape, encoding, param.part)
