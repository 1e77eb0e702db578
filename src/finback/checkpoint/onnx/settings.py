"""genai_config.json, as typed settings."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from finback.checkpoint.fields import Fields
from finback.params import SamplingParams

log = logging.getLogger(__name__)

_NAMES = {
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
_SESSION_TYPES: dict[str, type] = {
    "intra_op_num_threads": int,
    "inter_op_num_threads": int,
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "log_id": str,
    "log_severity_level": int,
    "graph_optimization_level": str,
}
SEARCH_TYPES: dict[str, type] = {
    **dict.fromkeys(("max_length", "min_length", "top_k", "no_repeat_ngram_size"), int),
    **dict.fromkeys(("num_beams", "num_return_sequences", "batch_size", "chunk_size"), int),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "length_penalty"), float),
    **dict.fromkeys(("do_sample", "early_stopping", "past_present_share_buffer"), bool),
    "diversity_penalty": float,
    "random_seed": int,
}
_MOST_ROWS = 1 << 16  # in one call
_MOST_SEARCHED = {"max_length": 1 << 40, "chunk_size": _MOST_ROWS}
_DECODER_KEYS = (
    "filename",
    "inputs",
    "outputs",
    "session_options",
    "run_options",
    "sliding_window",
    "pipeline",
)
_SHAPE_KEYS = (
    "head_size",
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
)
_TOKEN_KEYS = tuple(
    f"{kind}_token_id" for kind in ("bos", "eos", "pad", "sep", "bor", "eor", "bot", "eot")
)


@dataclass(frozen=True)
class Session:
    options: Mapping[str, Any] = field(default_factory=dict)  # those of _SESSION_TYPES
    entries: Mapping[str, str] = field(default_factory=dict)  # ONNX Runtime's config entries
    providers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by lower-case name
    run_entries: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    filename: str
    session: Session = field(default_factory=Session)
    inputs: tuple[str, ...] | None = None  # None binds all that the graph has
    outputs: tuple[str, ...] | None = None
    run_on_prompt: bool = True
    run_on_token_gen: bool = True
    is_lm_head: bool = False
    forwarded: Mapping[str, str] = field(default_factory=dict)  # outputs kept under other names
    reset_session: int = -1


@dataclass(frozen=True)
class Window:
    """Prompts go through in calls of exactly this many tokens."""

    size: int
    pads_last: bool


@dataclass(frozen=True)
class Settings:
    stages: tuple[Stage, ...]  # a plain decoder is one stage
    names: Mapping[str, str] = field(default_factory=lambda: _NAMES)
    model_type: str = "decoder"
    context: int | None = None
    vocab_size: int | None = None
    head_size: int | None = None
    eos: tuple[int, ...] = ()
    bos: int | None = None
    pad: int = 0
    window: Window | None = None
    search: Mapping[str, Any] = field(default_factory=dict)  # only what the file sets


def read_settings(document: Fields) -> Settings:
    model = document.section("model")
    decoder = model.section("decoder")
    _warn_of_unknown(document, ["model", "search"])
    _warn_of_unknown(model, ["type", "context_length", "vocab_size", "decoder", *_TOKEN_KEYS])
    _warn_of_unknown(decoder, [*_DECODER_KEYS, *_SHAPE_KEYS])
    shapes = {key: decoder.count(key) for key in _SHAPE_KEYS if decoder.get(key, int, 0)}

    names = dict(_NAMES)
    for section in (decoder.section("inputs"), decoder.section("outputs")):
        _warn_of_unknown(section, _NAMES)
        names |= {key: name for key in _NAMES if (name := section.get(key, str, None))}

    session = _session(decoder)
    stages = [_stage(name, stage, session) for name, stage in _entries(decoder, "pipeline")]
    pad = model.get("pad_token_id", int, 0)
    return Settings(
        stages=tuple(stages) or (Stage("decoder", _inside(decoder, "filename"), session),),
        names=names,
        model_type=model.need("type", str),
        context=model.count("context_length"),
        vocab_size=model.count("vocab_size") if model.get("vocab_size", int, 0) else None,
        head_size=shapes.get("head_size"),
        eos=tuple(model.token_ids("eos_token_id") or model.token_ids("pad_token_id")),
        bos=model.get("bos_token_id", int, None),
        pad=pad,
        window=_window(decoder.section("sliding_window")) if stages else None,
        search=read_search(document.section("search")),
    )


def read_search(search: Fields) -> dict[str, Any]:
    _warn_of_unknown(search, SEARCH_TYPES)
    for key, most in _MOST_SEARCHED.items():
        if search.get(key, int, 0):  # which is GenAI's way to say none
            search.count(key, most=most)
    return _given(search, SEARCH_TYPES)


def search_params(search: Mapping[str, Any]) -> SamplingParams:
    """GenAI's search options as ours, all but max_length."""
    shared = vars(SamplingParams()).keys() & SEARCH_TYPES.keys()
    same: dict[str, Any] = {key: search.get(key) for key in shared}
    same |= {"max_length": None, "top_p": search.get("top_p") or None}
    same |= {"do_sample": search.get("do_sample", False)}
    seed = search.get("random_seed", -1)
    return SamplingParams(**same, seed=seed if seed >= 0 else None)


def overlaid(document: Any, overlay: Any) -> Any:
    """Objects merge, key by key; anything else replaces."""
    if not (isinstance(document, dict) and isinstance(overlay, dict)):
        return overlay
    return document | {key: overlaid(document.get(key), value) for key, value in overlay.items()}


def leaves_folder(path: str) -> bool:
    return any(p.anchor or ".." in p.parts for p in (PurePosixPath(path), PureWindowsPath(path)))


def _entries(section: Fields, key: str) -> list[tuple[str, Fields]]:
    """The named objects of a list of objects, or of one object."""
    value = section.data.get(key)
    groups = [value] if isinstance(value, dict) else section.get(key, list, [])
    if not all(isinstance(group, dict) for group in groups):
        raise section.error(key, "must be a list of objects")
    prefix = f"{section.prefix}{key}."
    return [(name, Fields(g, section.file, prefix).section(name)) for g in groups for name in g]


def _stage(name: str, stage: Fields, inherited: Session) -> Stage:
    known = ["filename", "inputs", "outputs", "run_on_prompt", "run_on_token_gen", "is_lm_head"]
    known += ["output_names_forwarder", "reset_session_idx", "session_options", "run_options"]
    _warn_of_unknown(stage, [*known, "inherit_session_options"])
    inherits = stage.get("inherit_session_options", bool, False)
    own = _session(stage)
    base = inherited if inherits or "session_options" not in stage.data else Session()
    session = Session(
        {**base.options, **own.options},
        {**base.entries, **own.entries},
        own.providers or base.providers,
        own.run_entries or inherited.run_entries,
    )
    return Stage(
        name=name,
        filename=_inside(stage, "filename"),
        session=session,
        inputs=_texts(stage, "inputs"),
        outputs=_texts(stage, "outputs"),
        run_on_prompt=stage.get("run_on_prompt", bool, True),
        run_on_token_gen=stage.get("run_on_token_gen", bool, True),
        is_lm_head=stage.get("is_lm_head", bool, False),
        forwarded=_strings(stage.section("output_names_forwarder")),
        reset_session=stage.get("reset_session_idx", int, -1),
    )


def _session(owner: Fields) -> Session:
    section = owner.section("session_options")
    if "custom_ops_library" in section.data:
        raise section.error(
            "custom_ops_library", "would load native code, and a model is only data. Remove it"
        )
    if "enable_profiling" in section.data:
        log.warning("%s: enable_profiling would write files, and is ignored.", section.file)
    providers = {
        name.lower(): _strings(each) for name, each in _entries(section, "provider_options")
    }
    return Session(
        _given(section, _SESSION_TYPES),
        _strings(section, skip=[*_SESSION_TYPES, "provider_options", "enable_profiling"]),
        {name: options for name, options in providers.items() if name != "cpu"},
        _strings(owner.section("run_options"), skip=["log_severity_level"]),
    )


def _window(section: Fields) -> Window | None:
    if not section.data:
        return None
    known = ["window_size", "alignment", "slide_inputs", "slide_key_value_cache", "pad_value"]
    _warn_of_unknown(section, known)
    if section.get("slide_key_value_cache", bool, True):
        raise section.error(
            "slide_key_value_cache",
            "is on, and its sliding uint8 cache is not supported. Use a folder that has it off",
        )
    if (alignment := section.get("alignment", str, "right")) not in ("left", "right"):
        raise section.error("alignment", f"must be left or right, not {alignment!r}")
    if not section.get("slide_inputs", bool, True):
        return None
    return Window(section.count("window_size", most=_MOST_ROWS), alignment == "left")


def _given(section: Fields, types: Mapping[str, type]) -> dict[str, Any]:
    """Those of these fields that are set."""
    keys = [key for key in types if section.data.get(key) is not None]
    return {key: section.need(key, types[key]) for key in keys}


def _texts(section: Fields, key: str) -> tuple[str, ...] | None:
    names = section.get(key, list, None)
    if names is not None and not all(isinstance(name, str) for name in names):
        raise section.error(key, "must be a list of names")
    return None if names is None else tuple(names)


def _strings(section: Fields, skip: Iterable[str] = ()) -> dict[str, str]:
    """Options can name libraries to load and files to write, so none may be a path elsewhere."""
    keys = [key for key, value in section.data.items() if key not in skip and value is not None]
    return {key: _inside(section, key) for key in keys}


def _inside(section: Fields, key: str) -> str:
    value = section.need(key, str)
    if leaves_folder(value) and not section.prefix.endswith("forwarder."):
        raise section.error(key, f"is {value!r}, which leads outside the model's folder")
    return value


def _warn_of_unknown(section: Fields, known: Iterable[str]) -> None:
    for key in sorted(section.data.keys() - set(known)):
        log.warning("%s: %s%s is unknown, and is ignored.", section.file, section.prefix, key)
