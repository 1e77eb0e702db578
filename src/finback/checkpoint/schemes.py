"""What a config's quantization_config says of each matrix.

That is enough to size a model before it is downloaded. Reading it goes by each tensor's dtype.
"""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from finback.checkpoint.fields import Fields
from finback.quant.encoding import FP8_ROWS, MXFP4, Encoding

# The published checkpoints leave these unquantised without always saying so.
_NEVER = ("embed_tokens", "mlp.gate", "eh_proj")


class Scheme(Protocol):
    @property
    def block(self) -> int:
        """The side of FP8's square blocks."""

    def encoding(self, tensor: str) -> Encoding | None:
        """Of a matrix, or None if it is left as floats."""


@dataclass(frozen=True)
class BlockFp8:
    block: int
    skipped: tuple[str, ...]

    def encoding(self, tensor: str) -> Encoding | None:
        module = tensor.removesuffix(".weight")
        if module.endswith((*_NEVER, "lm_head")) or _is_listed(module, self.skipped):
            return None
        return Encoding("fp8", self.block)


@dataclass(frozen=True)
class Quark:
    settings: Fields = field(hash=False)
    excluded: frozenset[str]
    patterns: tuple[str, ...]  # of the excluded, those that are no plain names
    block: int = 128

    def encoding(self, tensor: str) -> Encoding | None:
        module = tensor.removesuffix(".weight")
        listed = not self.excluded.isdisjoint(_lineage(module)) or _is_listed(module, self.patterns)
        if listed or module.endswith(_NEVER):
            return None
        weight = self._layer_settings(module).section("weight")
        if not weight.data:
            return None
        kind = (weight.data.get("dtype"), weight.data.get("qscheme"))
        scales = (weight.data.get("group_size"), weight.data.get("scale_format"))
        if kind == ("fp4", "per_group") and scales == (32, "e8m0"):
            return MXFP4
        if kind in (("fp8_e4m3", "per_channel"), ("fp8_e4m3", "per_tensor")):
            return FP8_ROWS
        raise weight.error(
            "dtype",
            f"has {tensor} as {kind[0]}, {kind[1]}, with groups of {scales[0]}. Of Quark's "
            "schemes, only MXFP4 and FP8 per channel or per tensor can be read",
        )

    def _layer_settings(self, module: str) -> Fields:
        by_name = self.settings.section("layer_quant_config")
        for pattern in by_name.data:  # the first that matches, in the file's order
            if fnmatchcase(module, pattern):
                return by_name.section(pattern)
        by_type = self.settings.section("layer_type_quant_config").section("Linear")
        return by_type if by_type.data else self.settings.section("global_quant_config")


def read_scheme(config: Fields) -> Scheme | None:
    settings = config.section("quantization_config")
    if not settings.data:
        return None
    method = settings.get("quant_method", str, "an unknown method")
    if method == "quark":
        names = _names(settings, "exclude")
        return Quark(settings, frozenset(names), tuple(n for n in names if re.search(r"[*?[:]", n)))
    if method != "fp8":
        raise config.error(
            "quantization_config",
            f"says that the weights were quantised by {method}, which is not supported. "
            "Open the original model, which Finback quantises itself, or its FP8 or MXFP4 form",
        )
    if (kind := settings.get("fmt", str, "e4m3")) != "e4m3":
        raise settings.error("fmt", f"is {kind!r}, but only e4m3 can be read")
    sides = settings.get("weight_block_size", list, [0, 0])
    if sides not in ([side, side] for side in (0, 32, 64, 128, 256)):
        raise settings.error("weight_block_size", f"is {sides}, but must be like [128, 128]")
    skipped = _names(settings, "modules_to_not_convert") + _names(settings, "ignored_layers")
    return BlockFp8(int(sides[0]), skipped)


def _names(settings: Fields, key: str) -> tuple[str, ...]:
    names = tuple(map(str, settings.get(key, list, [])))
    for pattern in (name[3:] for name in names if name.startswith("re:")):
        try:
            re.compile(pattern)
        except re.error as error:
            raise settings.error(key, f"holds {pattern!r}, which is no regex ({error})") from None
    return names


def _is_listed(module: str, entries: tuple[str, ...]) -> bool:
    """By its name, a parent's, a glob, or `re:` and a regular expression."""
    return any(
        re.match(entry[3:], module)
        if entry.startswith("re:")
        else fnmatchcase(module, entry) or module.startswith(f"{entry}.")
        for entry in entries
    )


def _lineage(module: str) -> list[str]:
    return [module, *(module[: dot.start()] for dot in re.finditer(r"\.", module))]
