"""The parsed genai_config.json: a folder's stages, session options and input and output names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

PORTS = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "position_ids": "position_ids",
    "past_sequence_length": "past_sequence_length",
    "total_sequence_length": "total_sequence_length",
    "current_sequence_length": "current_sequence_length",
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "logits": "logits",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}


@dataclass(frozen=True)
class Session:
    options: Mapping[str, Any] = field(default_factory=dict)  # attributes of SessionOptions
    entries: Mapping[str, str] = field(default_factory=dict)  # ONNX Runtime's config entries
    providers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by lower-case name
    run_entries: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    filename: str
    session: Session = field(default_factory=Session)
    inputs: Sequence[str] | None = None  # None means all of the graph's
    outputs: Sequence[str] | None = None
    run_on_prompt: bool = True
    run_on_token_gen: bool = True
    is_lm_head: bool = False
    forwarded: Mapping[str, str] = field(default_factory=dict)  # new names for some outputs
    reset_session: int = -1


@dataclass(frozen=True)
class Window:
    """The fixed number of tokens that each prefill call of a pipeline takes."""

    size: int
    pads_last: bool


@dataclass(frozen=True)
class Settings:
    stages: tuple[Stage, ...]  # a plain decoder is one stage
    names: Mapping[str, str] = field(default_factory=lambda: PORTS)
    model_type: str = "decoder"
    context: int | None = None
    vocab_size: int | None = None
    head_size: int | None = None
    eos: tuple[int, ...] = ()
    bos: int | None = None
    pad: int = 0
    window: Window | None = None
    search: Mapping[str, Any] = field(default_factory=dict)  # only what the file sets


def overlaid(document: Any, overlay: Any) -> Any:
    """Merges `overlay` into a JSON document: objects key by key, other values by replacement."""
    if not (isinstance(document, dict) and isinstance(overlay, dict)):
        return overlay
    return document | {key: overlaid(document.get(key), value) for key, value in overlay.items()}


def leaves_folder(path: str) -> bool:
    return any(p.anchor or ".." in p.parts for p in (PurePosixPath(path), PureWindowsPath(path)))
