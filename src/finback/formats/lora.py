"""Reads a LoRA adapter, from PEFT's folder or from a GGUF file, as lazy updates of weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from finback.errors import InputError
from finback.files.documents import Document
from finback.formats.base import Weight
from finback.formats.gguf.container import Keys
from finback.formats.gguf.model import GgufModel
from finback.formats.source import Source
from finback.formats.tensor_file import read_header
from finback.formats.views import Transposed
from finback.quant.encoding import FP32, Encoding, Floats, to_floats

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# PEFT's options that make an adapter more than a sum of matrices, or that change its base model.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_PEFT_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")


@dataclass(frozen=True)
class LowRank:
    """The update `scale * B @ A` of one matrix, or of each matrix in a stack of experts.

    The factors of a stack lie one after another in the rows of `a` and `b`. All its matrices may
    also share one factor.
    """

    a: Weight  # [rank, in]
    b: Weight  # [out, rank]
    scale: float
    out: int
    stack: int = 1
    encoding: Encoding = FP32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack * self.out, self.a.shape[1]

    def rows(self, start: int, stop: int) -> Floats:
        rank, out, products = self.b.shape[1], self.out, []
        for index in range(start // out, -(-stop // out)):
            first, end = max(start - index * out, 0), min(stop - index * out, out)
            in_a, in_b = index * rank % self.a.shape[0], index * out % self.b.shape[0]
            a, b = self.a.rows(in_a, in_a + rank), self.b.rows(in_b + first, in_b + end)
            products.append(to_floats(b) @ to_floats(a))
        return np.concatenate(products) * np.float32(self.scale)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. Its tensors are keyed by the base model's names in the same file format."""

    files: tuple[Path, ...]  # the weights' file comes first
    architecture: str | None  # general.architecture if it is a GGUF file
    updates: Mapping[str, Weight]  # added to the base model's matrices
    replacements: Mapping[str, Weight]  # tensors that were trained whole, such as modules_to_save
    magnitudes: Mapping[str, Weight] = field(default_factory=dict)  # DoRA's row norms, as [out, 1]


class _PeftConfig(Document, extra="allow"):
    peft_type: Literal["LORA"] = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = Field(default={})
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        patterns = self.alpha_pattern.items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matches, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @model_validator(mode="after")
    def _check_mergeable(self) -> Self:
        extra: dict[str, Any] = self.model_extra or {}
        found = [name for name in _UNSUPPORTED if extra.get(name)]
        # The other initialisations, such as PiSSA's, subtract a part of the base model's weights.
        if self.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
            found.append(f"init_lora_weights={self.init_lora_weights}")
        if found:
            raise ValueError(
                f"has {found[0]:.60}, which Finback cannot merge. Merge the adapter with PEFT's "
                "merge_and_unload, and open the result"
            )
        for key in self.alpha_pattern:
            try:
                re.compile(f"({key})")
            except re.error:
                raise ValueError(f"has {key!r:.60} in alpha_pattern, which is no regex") from None
        return self


def read_peft(source: Source) -> Adapter:
    for name in (PEFT_CONFIG, PEFT_WEIGHTS):
        if name not in source.files:
            raise InputError(
                f"{source.name} has no {name}. A LoRA adapter is a GGUF file, or a folder with "
                f"{PEFT_CONFIG} and {PEFT_WEIGHTS}. A .bin file is a pickle, and is not read."
            )
    [config_path] = source.fetch([PEFT_CONFIG])
    config, [path] = _PeftConfig.read(config_path), source.fetch([PEFT_WEIGHTS])
    factors: dict[str, dict[str, Weight]] = {}
    replacements, magnitudes = dict[str, Weight](), dict[str, Weight]()
    for name, tensor in read_header(path)[0].items():
        name = name.removeprefix("base_model.model.")
        if not (match := _PEFT_TENSOR.fullmatch(name)):
            replacements[name.replace(".base_layer.", ".")] = tensor
        elif match[2] == "magnitude_vector":
            magnitudes[f"{match[1]}.weight"] = replace(tensor, shape=(math.prod(tensor.shape), 1))
        else:
            factors.setdefault(match[1], {})[match[2]] = tensor

    updates: dict[str, Weight] = {}
    for module, parts in factors.items():
        a, b = parts.get("A"), parts.get("B")
        if parts.keys() == {"embedding_A", "embedding_B"}:  # its update is (B @ A) transposed
            if f"{module}.weight" in magnitudes:
                raise InputError(f"{path} has DoRA on an embedding, which Finback cannot merge.")
            a, b = Transposed(parts["embedding_B"]), Transposed(parts["embedding_A"])
        if not (a and b and len(a.shape) == len(b.shape) == 2 and 0 < a.shape[0] == b.shape[1]):
            raise _unpaired(path, module)
        updates[f"{module}.weight"] = LowRank(a, b, config.scale(module, b.shape[1]), b.shape[0])
    return Adapter((path, config_path), None, updates, replacements, magnitudes)


def read_gguf(file: GgufModel) -> Adapter:
    keys = Keys(file.header, "adapter.")
    if keys.get("type", str, "") != "lora":
        raise InputError(f"{file.origin} is not a LoRA adapter. Check the file that --lora names.")
    if "adapter.alora.invocation_tokens" in file.header.keys:
        raise InputError(f"{file.origin} is an activated LoRA (aLoRA), which cannot be merged.")
    alpha, paths = keys.get("lora.alpha", float, 0.0), file.open()
    updates, replacements = dict[str, Weight](), dict[str, Weight](file.tensors)
    for name in sorted({n[:-7] for n in file.tensors if n.endswith((".lora_a", ".lora_b"))}):
        a, b = (file.tensors.get(f"{name}.lora_{half}") for half in "ab")
        if not (a and b and len(a.shape) == len(b.shape) == 2):
            raise _unpaired(paths[0], name)
        del replacements[a.info.name], replacements[b.info.name]
        rank = b.shape[1]
        scale = alpha / rank if alpha else 1.0  # as in llama.cpp
        stacks = {math.prod(factor.info.shape[:-2]) for factor in (a, b)}
        if name == "token_embd.weight" and a.shape[1] == rank:  # lora_a is [token, rank]
            updates[name] = LowRank(Transposed(b), a, scale, a.shape[0])
        elif a.info.shape[-2] == rank and stacks <= {1, max(stacks)}:
            updates[name] = LowRank(a, b, scale, b.info.shape[-2], max(stacks))
        else:
            raise _unpaired(paths[0], name)
    return Adapter(tuple(paths), file.architecture, updates, replacements)


def _unpaired(path: Path, module: str) -> InputError:
    return InputError(
        f"{path} does not have both LoRA factors of {module} with the same rank. Fetch it again."
    )
