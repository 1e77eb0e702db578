"""What every source of a model becomes."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pydantic import field_validator

from finback.errors import InputError
from finback.files.documents import Document
from finback.formats.source import Source
from finback.options.loading import Device, Precision
from finback.options.sampling import SamplingParams
from finback.quant.encoding import BF16, FP16, FP32, Encoding, Floats, Quantize, Rows, to_floats
from finback.quant.quantize import convert, is_finite, search

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]

_SLAB_VALUES = 1 << 20
_MAY_BE_SPARE: tuple[str, ...] = ("inv_freq", "lm_head.weight", ":keys", ":values")
# Other engines' scales for FP8 activations and caches, which Finback chooses for itself.
_MAY_BE_SPARE += tuple(f".{x}_scale" for x in ("q", "k", "v", "kv", "prob", "input", "output"))
_ADVICE = "Check that the config and the weights belong together."


class Weight(Protocol):
    """A tensor that is read only when asked, and only in part. Safe across threads."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def encoding(self) -> Encoding: ...

    def rows(self, start: int, stop: int) -> Rows: ...


@dataclass(frozen=True)
class RowRange:
    """Some rows of a weight: one of several projections that were packed, or a rank's share."""

    whole: Weight
    first: int
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.whole.shape[1:])

    @property
    def encoding(self) -> Encoding:
        return self.whole.encoding

    def rows(self, start: int, stop: int) -> Rows:
        return self.whole.rows(self.first + start, self.first + stop)


def slabs(shape: tuple[int, ...], multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Ranges of rows, a few megabytes each, so that memory never follows the model's size."""
    step = max(1, _SLAB_VALUES // math.prod(shape[1:]) // multiple) * multiple
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def fingerprint(files: Iterable[Path]) -> str:
    return " ".join(f"{f.resolve().name}:{f.stat().st_size}:{f.stat().st_mtime_ns}" for f in files)


@dataclass(frozen=True)
class Weights:
    """Tensors under their Hugging Face names."""

    tensors: Mapping[str, Weight]
    fingerprint: str  # changes whenever the tensors may have
    quantize: Quantize = search
    origin: str = "The model"  # for messages

    @property
    def widest_float(self) -> Encoding:
        """The float type that holds every matrix exactly."""
        kinds = {weight.encoding for weight in self.tensors.values() if len(weight.shape) > 1}
        return kinds.pop() if kinds in ({FP16}, {BF16}) else FP32

    def __getitem__(self, name: str) -> Weight:
        return self.tensors[name]

    def floats(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        stop = self[name].shape[0] if stop is None else stop
        return to_floats(self.read(name, FP32, start, stop))

    def read(self, name: str, encoding: Encoding, start: int, stop: int) -> Rows:
        """Some rows, in the encoding that they are wanted in."""
        rows = convert(self[name].rows(start, stop), encoding, self.quantize)
        if not is_finite(rows):
            raise InputError(
                f"{self.origin}: {name} holds values that are not finite, or too large for "
                f"{encoding}. Try -p fp32; if that fails too, the checkpoint is damaged."
            )
        return rows


class TokenizerConfig(Document):
    """What Finback reads of tokenizer_config.json."""

    bos_token: str | None = None
    eos_token: str | None = None
    unk_token: str | None = None
    pad_token: str | None = None
    add_bos_token: bool | None = None

    @field_validator("bos_token", "eos_token", "unk_token", "pad_token", mode="before")
    @classmethod
    def _content(cls, token: Any) -> Any:
        return token.get("content", token) if isinstance(token, dict) else token


@dataclass(frozen=True)
class TokenizerFiles:
    definition: Callable[[], str]  # reads tokenizer.json, which is too large to keep
    origin: str  # where that is from, for messages
    config: TokenizerConfig
    chat_template: str | None
    template_origin: str = "the model"
    go_template: str | None = None  # a Modelfile's TEMPLATE


@dataclass(frozen=True)
class GenerationConfig:
    sampling: SamplingParams  # only what the files set
    stop_tokens: frozenset[int]
    max_length: int | None = None  # the default context, where it is less than the model has
    stop: tuple[str, ...] = ()
    system: str | None = None  # for a chat that has no system message
    examples: tuple[tuple[str, str], ...] = ()  # roles and texts that go before every chat


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str  # a Hub id or a folder: what `finback models` knows it by
    location: str | Path = ""  # what opens it again, from any process
    config: Mapping[str, Any]  # as in config.json, whatever the file format
    config_origin: str  # for messages
    generation: GenerationConfig
    tokenizer: TokenizerFiles
    # Opening the weights may download them, so it waits until the model is known to fit.
    open_weights: Callable[[Shapes], Weights]
    opened: Weights | None = None  # once that is done
    floats: Encoding = BF16  # the type that its config says the weights have
    # If it is quantised: each tensor's encoding, as far as that is known with no download.
    encoding_of: Callable[[str], Encoding | None] | None = None
    # If it was saved ready to run, in what precision. Its codes are then kept, unless -p differs.
    precision: Precision | None = None
    label: str | None = None  # its own name for that, such as Q4_K_M
    format: str = "safetensors"
    obstacle: str | None = None  # why it can run only as the graph that its file holds
    provider: str | None = None  # the ONNX Runtime provider that it was built for, unless the CPU's

    def weights(self, wanted: Shapes, mtp: tuple[str, ...] = ()) -> Weights:
        """The weights, once they are known to be the tensors that the model needs. `mtp` has the
        prefixes of an MTP layer's tensors, which need not be wanted."""
        weights = self.open_weights(wanted)
        for name, shape in wanted.items():
            if name not in weights.tensors and name.startswith(mtp):
                raise InputError(
                    f"{self.name} has no MTP layer, though its config counts one: there is no "
                    f"{name}. Open a checkpoint that has kept it, or use --method ngram."
                )
            if name not in weights.tensors:
                raise InputError(
                    f"{self.name} has no tensor {name}, which its config calls for. {_ADVICE}"
                )
            if weights[name].shape != shape:
                raise InputError(
                    f"{self.name}: {name} has the shape {list(weights[name].shape)}, but its "
                    f"config calls for {list(shape)}. {_ADVICE}"
                )
        spare = [name for name in weights.tensors if not (name in wanted or name.startswith(mtp))]
        if spare := [name for name in spare if not name.endswith(_MAY_BE_SPARE)]:
            self._refuse_unread_layer_tensors(spare, wanted, weights)
            log.warning("%d tensors are not used, such as %s.", len(spare), spare[0])
        return replace(weights, origin=self.name)

    def _refuse_unread_layer_tensors(
        self, spare: list[str], wanted: Shapes, weights: Weights
    ) -> None:
        layers = set(map(_layer_of, wanted)) - {None}
        for name in spare:
            if _layer_of(name) in layers and not _is_zero_bias(name, weights):
                raise InputError(
                    f"{self.name} has the tensor {name}, which a {self.config.get('model_type')} "
                    f"model does not have, so it is another architecture. {_ADVICE}"
                )


def _layer_of(tensor: str) -> str | None:
    return found[0] if (found := re.match(r".*?\blayers\.\d+\.", tensor)) else None


def _is_zero_bias(tensor: str, weights: Weights) -> bool:
    """Whether a tensor is a bias of zeros, such as AutoGPTQ writes for every matrix."""
    return tensor.endswith("bias") and not weights.floats(tensor).any()


@dataclass(frozen=True)
class Selection:
    """Which of a folder's models is meant."""

    within: str = ""  # a subfolder or a file
    device: Device = "auto"
    precision: Precision | None = None
    format: str | None = None  # the one that the runner needs, if it needs one
    genai_overlay: Mapping[str, Any] | None = None
    tag: str = ""  # a quantisation, among GGUF files


@dataclass(frozen=True)
class Format:
    """A way to store a model in files. formats/registry.py lists them."""

    holds: Callable[[Source, Selection], bool]  # whether the weights are there in this format
    is_whole: Callable[[Source, Selection], bool]  # whether a download has all that it needs
    read: Callable[[Source, Selection], Checkpoint]
    suffix: str | None = None  # of a file that may be named in place of a folder
