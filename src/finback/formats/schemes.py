"""Parses a config's quantization_config, with one class for each quant_method.

A scheme's `encoding` predicts how a matrix is stored, which is enough to size a model before it is
downloaded. When the weights are read, each tensor's own dtype decides.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import AfterValidator, Field

from finback.errors import InputError
from finback.files.documents import Document
from finback.formats.packed_integers import Layout
from finback.options.loading import Precision
from finback.quant.encoding import Encoding
from finback.quant.integer import INT8
from finback.quant.small_floats import FP8_ROWS, MXFP4, Fp8

# These methods quantise linear layers only, so their configs do not list the embedding.
_EMBEDDING = "embed_tokens"


def _checked_pattern(name: str) -> str:
    try:
        re.compile(name[3:] if name.startswith("re:") else "")
    except re.error as error:
        raise ValueError(f"holds {name[3:]!r}, which is no regex ({error})") from None
    return name


_Modules = Annotated[list[Annotated[str, AfterValidator(_checked_pattern)]], Field(default=[])]


def _square(sides: list[int]) -> list[int]:
    if sides not in ([side, side] for side in (0, 32, 64, 128, 256)):
        raise ValueError("should be like [128, 128]")
    return sides


_SquareBlock = Annotated[list[int], AfterValidator(_square), Field(default=[0, 0])]
_Weights = TypeVar("_Weights")


class BlockFp8(Document):
    """FP8 with a scale for each square block, or for each row if it has no block size."""

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: _SquareBlock
    modules_to_not_convert: _Modules
    ignored_layers: _Modules

    @property
    def block(self) -> int:
        return self.weight_block_size[0]

    def encoding(self, tensor: str) -> Encoding | None:
        """Returns the encoding of a matrix, or None if the checkpoint keeps it in floats."""
        module, skipped = tensor.removesuffix(".weight"), self.modules_to_not_convert
        if module.endswith((_EMBEDDING, "lm_head")):
            return None
        return None if _is_listed(module, skipped + self.ignored_layers) else Fp8(self.block)


class Mxfp4Experts(Document):
    """transformers' mxfp4 method, which quantises only the experts of MoE layers."""

    modules_to_not_convert: _Modules

    block: ClassVar[int] = 128

    def encoding(self, tensor: str) -> Encoding | None:
        stack, is_expert, _ = tensor.partition(".experts.")
        skipped = _is_listed(f"{stack}.experts", self.modules_to_not_convert)
        return MXFP4 if is_expert and tensor.endswith(".weight") and not skipped else None


class _QuarkLayer(Document):
    weight: dict[str, Any] = Field(default={})


class Quark(Document):
    """AMD Quark's config, which may set MXFP4 or FP8 for each layer."""

    exclude: _Modules
    global_quant_config: _QuarkLayer | None = None
    layer_quant_config: dict[str, _QuarkLayer] = Field(default={})
    layer_type_quant_config: dict[str, _QuarkLayer] = Field(default={})

    origin: Any  # for messages

    block: ClassVar[int] = 128

    def encoding(self, tensor: str) -> Encoding | None:
        module, (names, patterns) = tensor.removesuffix(".weight"), self._excluded
        listed = not names.isdisjoint(_lineage(module)) or _is_listed(module, patterns)
        if listed or module.endswith(_EMBEDDING) or not (weight := self._weight_settings(module)):
            return None
        kind = (weight.get("dtype"), weight.get("qscheme"))
        scales = (weight.get("group_size"), weight.get("scale_format"))
        if kind == ("fp4", "per_group") and scales == (32, "e8m0"):
            return MXFP4
        if kind in (("fp8_e4m3", "per_channel"), ("fp8_e4m3", "per_tensor")):
            return FP8_ROWS
        raise InputError(
            f"{self.origin} has {tensor} as {kind[0]}, {kind[1]}, with groups of {scales[0]}."
            " Of Quark's schemes, only MXFP4 and FP8 per channel or per tensor can be read."
        )

    @cached_property
    def _excluded(self) -> tuple[set[str], list[str]]:
        """Returns all entries of `exclude` as a set, and a list of the entries that are patterns.

        The set keeps lookups fast, as there may be hundreds of entries but few patterns.
        """
        return set(self.exclude), [name for name in self.exclude if re.search(r"[*?[:]", name)]

    def _weight_settings(self, module: str) -> dict[str, Any]:
        by_name = (v for k, v in self.layer_quant_config.items() if fnmatchcase(module, k))
        layer = next(by_name, self.layer_type_quant_config.get("Linear", self.global_quant_config))
        return layer.weight if layer else {}


class PackedIntegers(Document):
    """The base class of quantisation configs with integer weights, such as AWQ's and GPTQ's.

    Finback rounds to int8 any matrix that the checkpoint leaves unquantised.
    """

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    def skips(self, module: str) -> bool:
        raise NotImplementedError

    def encoding(self, tensor: str) -> Encoding | None:
        if (module := tensor.removesuffix(".weight")) == tensor:  # such as a half of kv_b_proj
            return None
        is_rounded = module.endswith(_EMBEDDING) or self.layout.reordered or self.skips(module)
        return INT8 if is_rounded else self.layout.encoding


def _whole_blocks(size: int) -> int:
    if size not in (-1, 16) and (size < 1 or size % 32):
        raise ValueError("should be 16, a multiple of 32, or -1 for whole rows")
    return max(size, 0)


_Group = Annotated[int, AfterValidator(_whole_blocks)]


class Awq(PackedIntegers):
    bits: Literal[4] = 4
    group_size: _Group = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    modules_to_not_convert: list[str] = Field(default=[])

    @property
    def layout(self) -> Layout:
        return Layout("awq", self.bits, self.group_size, not self.zero_point, False)

    def skips(self, module: str) -> bool:
        return module == "lm_head" or any(part in module for part in self.modules_to_not_convert)


class Gptq(PackedIntegers):
    bits: Literal[4, 8]
    group_size: _Group = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    dynamic: dict[str, Any] = Field(default={}, max_length=0)  # other settings for some modules

    @property
    def layout(self) -> Layout:
        reordered = self.desc_act and not self.static_groups and self.group_size > 0
        return Layout(self.checkpoint_format, self.bits, self.group_size, self.sym, reordered)

    def skips(self, module: str) -> bool:
        return module == "lm_head" and not self.lm_head


class _CompressedIntegers(Document):
    num_bits: Literal[4, 8]
    type: Literal["int"] = "int"
    strategy: Literal["group", "channel", "tensor"] = "group"
    group_size: _Group = 0
    symmetric: bool = True
    actorder: bool | str = False


class _CompressedFloats(Document):
    num_bits: Literal[8]
    strategy: Literal["channel", "tensor", "block"] = "tensor"
    block_structure: _SquareBlock
    symmetric: Literal[True] = True


class _CompressedGroup(Document, Generic[_Weights]):
    targets: _Modules
    weights: _Weights


class _CompressedTensors(Document, Generic[_Weights]):
    """The quantization_config of a compressed-tensors checkpoint, as llm-compressor writes it.

    Its settings for activations are ignored, as Finback keeps activations at a higher precision.
    """

    config_groups: dict[str, _CompressedGroup[_Weights]] = Field(min_length=1, max_length=1)
    ignore: _Modules
    transform_config: dict[str, Any] = Field(default={}, max_length=0)  # Hadamard rotations

    @property
    def group(self) -> _CompressedGroup[_Weights]:
        return next(iter(self.config_groups.values()))

    def skips(self, module: str) -> bool:
        targets = self.group.targets
        is_target = not targets or "Linear" in targets or _is_listed(module, targets)
        return not is_target or _is_listed(module, self.ignore)


class CompressedIntegers(_CompressedTensors[_CompressedIntegers], PackedIntegers):
    """compressed-tensors with integer weights, such as W4A16 and W8A8."""

    format: Literal["pack-quantized", "int-quantized", "naive-quantized"]

    @property
    def layout(self) -> Layout:
        weights = self.group.weights
        group = weights.group_size if weights.strategy == "group" else 0
        reordered = weights.actorder in (True, "group", "dynamic")
        if self.format == "pack-quantized":
            return Layout("compressed", weights.num_bits, group, weights.symmetric, reordered)
        return Layout("int8", 8, group, weights.symmetric, reordered)  # a byte even for 4 bits


class CompressedFp8(_CompressedTensors[_CompressedFloats]):
    """compressed-tensors with FP8 weights, scaled per tensor, per channel or per block."""

    format: Literal["float-quantized", "naive-quantized"]

    @property
    def block(self) -> int:
        weights = self.group.weights
        return weights.block_structure[0] if weights.strategy == "block" else 0

    def encoding(self, tensor: str) -> Encoding | None:
        module = tensor.removesuffix(".weight")
        return None if module.endswith(_EMBEDDING) or self.skips(module) else Fp8(self.block)


def _has_float_weights(settings: Mapping[str, Any]) -> bool:
    match settings.get("config_groups"):
        case dict(groups) if groups:
            match next(iter(groups.values())):
                case {"weights": {"type": "float"}}:
                    return True
    return False


Scheme = BlockFp8 | Mxfp4Experts | Quark | PackedIntegers | CompressedFp8
_SCHEMES: dict[str, type[Scheme]] = {
    "fp8": BlockFp8,
    "mxfp4": Mxfp4Experts,
    "quark": Quark,
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedIntegers,
}


def stored_precision(scheme: Scheme | None) -> Precision | None:
    """Returns the --precision value that runs an integer checkpoint without requantising it."""
    if not isinstance(scheme, PackedIntegers):
        return None
    return "int4" if scheme.layout.bits == 4 and not scheme.layout.reordered else "int8"


class _Config(Document):
    quantization_config: dict[str, Any] = Field(default={})


def read_scheme(config: Mapping[str, Any], origin: object) -> Scheme | None:
    if not (settings := _Config.parse(config, origin).quantization_config):
        return None
    method = settings.get("quant_method") or "an unknown method"
    if not (scheme := _SCHEMES.get(str(method))):
        raise InputError(
            f"{origin}: quantization_config says that the weights were quantised by {method!r:.60},"
            " which is not supported. Open the original model, which Finback quantises itself, or"
            " its GGUF, AWQ, GPTQ, FP8 or MXFP4 form."
        )
    if scheme is CompressedIntegers and _has_float_weights(settings):
        scheme = CompressedFp8
    origin = f"{origin}: quantization_config"
    return scheme.parse(settings | {"origin": origin}, origin)


def _is_listed(module: str, entries: Sequence[str]) -> bool:
    """Whether an entry matches a module: by its name, a parent's name, a glob or `re:REGEX`."""
    return any(
        re.match(entry[3:], module)
        if entry.startswith("re:")
        else fnmatchcase(module, entry) or module.startswith(f"{entry}.")
        for entry in entries
    )


def _lineage(module: str) -> list[str]:
    return [module, *(module[: dot.start()] for dot in re.finditer(r"\.", module))]
