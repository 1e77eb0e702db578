"""Parses and validates the genai_config.json of ONNX Runtime GenAI."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from finback.errors import InputError
from finback.files.documents import Count, Document, TokenIds
from finback.formats.onnx.settings import PORTS, Session, Settings, Stage, Window, leaves_folder
from finback.options.foreign.genai import SEARCH_TYPES

log = logging.getLogger(__name__)

_MAX_ROWS = 1 << 16  # tokens in one call of a graph


def _inside(path: str) -> str:
    """Returns `path` after checking that it stays inside the model's folder.

    The check is needed because options can name libraries to load and files to write.
    """
    if leaves_folder(path):
        raise ValueError(f"is {path!r}, which leads outside the model's folder")
    return path


_Inside = Annotated[str, AfterValidator(_inside)]
_Size = Annotated[int, Field(ge=0, le=1 << 40)]  # GenAI writes 0 for a size that is not set
_LISTED = BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)


class _Section(Document, extra="allow"):
    """An object in genai_config.json. Its unknown keys are kept, to be warned about."""


class _Entries(Document, extra="allow"):
    __pydantic_extra__: dict[str, _Inside] = Field(init=False)

    @property
    def entries(self) -> dict[str, str]:
        return self.model_extra or {}


class _RunOptions(_Entries):
    log_severity_level: Any = None


class _SessionOptions(_Entries):
    intra_op_num_threads: int | None = None
    inter_op_num_threads: int | None = None
    enable_cpu_mem_arena: bool | None = None
    enable_mem_pattern: bool | None = None
    log_id: str | None = None
    log_severity_level: int | None = None
    graph_optimization_level: str | None = None
    provider_options: Annotated[list[dict[str, _Entries]], _LISTED] = Field(
        default=[], exclude=True
    )
    enable_profiling: Any = Field(default=None, exclude=True)
    custom_ops_library: Any = None

    @field_validator("custom_ops_library")
    @classmethod
    def _refuse(cls, _: Any) -> None:
        raise ValueError("would load native code, and a model is only data. Remove it")


class _HasSession(_Section):
    session_options: _SessionOptions | None = None
    run_options: _RunOptions | None = None

    def session(self, origin: str) -> Session:
        own = self.session_options or _SessionOptions()
        if own.enable_profiling is not None:
            log.warning("%s: enable_profiling would write files, and is ignored.", origin)
        providers = {k.lower(): v.entries for each in own.provider_options for k, v in each.items()}
        return Session(
            own.model_dump(exclude_none=True, exclude=set(own.entries)),
            own.entries,
            {name: options for name, options in providers.items() if name != "cpu"},
            self.run_options.entries if self.run_options else {},
        )


class _Stage(_HasSession):
    filename: _Inside
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    run_on_prompt: bool = True
    run_on_token_gen: bool = True
    is_lm_head: bool = False
    output_names_forwarder: dict[str, str] = Field(default={})
    reset_session_idx: int = -1
    inherit_session_options: bool = False

    def stage(self, name: str, inherited: Session, origin: str) -> Stage:
        own = self.session(origin)
        base = inherited if self.inherit_session_options or not self.session_options else Session()
        session = Session(
            {**base.options, **own.options},
            {**base.entries, **own.entries},
            own.providers or base.providers,
            own.run_entries or inherited.run_entries,
        )
        same = self.model_dump(include={field.name for field in fields(Stage)} & vars(self).keys())
        forwarded, reset = self.output_names_forwarder, self.reset_session_idx
        return Stage(name, session=session, forwarded=forwarded, reset_session=reset, **same)


class _Window(_Section):
    window_size: int | None = Field(default=None, gt=0, le=_MAX_ROWS)
    alignment: Literal["left", "right"] = "right"
    slide_inputs: bool = True
    slide_key_value_cache: bool = True
    pad_value: Any = None
    # These two let GenAI shrink its KV cache. They are ignored, as Finback keeps every position.
    layers: Any = None
    cache_slack: Any = None

    def window(self, origin: str) -> Window | None:
        if self.slide_key_value_cache:
            raise InputError(
                f"{origin}: sliding_window.slide_key_value_cache is on, and its sliding uint8 "
                "cache is not supported. Use a folder that has it off."
            )
        if not self.slide_inputs:
            return None
        if not self.window_size:
            raise InputError(f"{origin}: sliding_window.window_size is missing.")
        return Window(self.window_size, self.alignment == "left")


def _section(name: str, types: Mapping[str, Any]) -> Any:
    optional: dict[str, Any] = {key: (kind | None, None) for key, kind in types.items()}
    return create_model(name, __base__=_Section, **optional)


_Ports = _section("Ports", dict.fromkeys(PORTS, str))
_Rows = Annotated[int, Field(ge=0, le=_MAX_ROWS)]
_Search = _section("Search", SEARCH_TYPES | {"max_length": _Size, "chunk_size": _Rows})


class _Decoder(_HasSession):
    filename: _Inside | None = None
    inputs: _Ports | None = None  # type: ignore[valid-type]
    outputs: _Ports | None = None  # type: ignore[valid-type]
    sliding_window: _Window | None = None
    pipeline: Annotated[list[dict[str, _Stage]], _LISTED] = Field(default=[])
    head_size: _Size = 0
    hidden_size: _Size = 0
    num_attention_heads: _Size = 0
    num_hidden_layers: _Size = 0
    num_key_value_heads: _Size = 0

    @model_validator(mode="after")
    def _has_a_graph(self) -> Self:
        if not (self.filename or any(self.pipeline)):
            raise ValueError("has neither a filename nor a pipeline")
        return self


class _Model(_Section):
    type: str
    context_length: Count
    vocab_size: _Size = 0
    decoder: _Decoder
    bos_token_id: int | None = None
    eos_token_id: TokenIds = Field(default=[])
    pad_token_id: int | None = None


class _GenaiConfig(_Section):
    model: _Model
    search: _Search | None = None  # type: ignore[valid-type]


def read_settings(data: Mapping[str, Any], origin: str) -> Settings:
    document = _GenaiConfig.parse(data, origin)
    for name in _unknown(document):
        if not re.fullmatch(r"model\.(sep|[be]o[rt])_token_id", name):
            log.warning("%s: %s is unknown, and is ignored.", origin, name)
    model, decoder = document.model, document.model.decoder
    session, window, pad = decoder.session(origin), decoder.sliding_window, model.pad_token_id
    stages = [v.stage(k, session, origin) for each in decoder.pipeline for k, v in each.items()]
    return Settings(
        stages=tuple(stages) or (Stage("decoder", str(decoder.filename), session),),
        names=PORTS | _given(decoder.inputs) | _given(decoder.outputs),
        model_type=model.type,
        context=model.context_length,
        vocab_size=model.vocab_size or None,
        head_size=decoder.head_size or None,
        eos=tuple(model.eos_token_id or ([] if pad is None else [pad])),
        bos=model.bos_token_id,
        pad=pad or 0,
        window=window.window(origin) if stages and window and window.model_fields_set else None,
        search=_given(document.search),
    )


def _given(section: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(section).items() if v is not None} if section else {}


def _unknown(value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(value, _Section):
        yield from (prefix + key for key in sorted(value.model_extra or ()))
        value = vars(value)
    for key, each in value.items() if isinstance(value, dict) else ():
        for item in each if isinstance(each, list) else [each]:
            yield from _unknown(item, f"{prefix}{key}.")
