"""Which model is opened, and how it is run."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from finback.errors import InputError
from finback.params.rules import (
    FLAG,
    OBJECT,
    TEXT,
    Options,
    Rule,
    integer,
    number,
    one_of,
    option,
)

log = logging.getLogger(__name__)

Precision = Literal["int4", "int8", "fp16", "bf16", "fp32"]
Device = Literal["auto", "cpu", "cuda", "rocm", "dml", "qnn"]
RunnerName = Literal["native", "torch", "onnxruntime"]
LoadFormat = Literal["auto", "dummy"]
Quantizer = Literal["search", "rtn", "gptq"]
CacheType = Literal["auto", "bf16", "fp16", "bfloat16", "float16", "fp8", "fp8_e4m3"]
Method = Literal["ngram", "mtp", "draft", "none"]
Dispatch = Literal["bf16", "fp4"]
Combine = Literal["bf16", "none", "fp8_blockwise"]

_USUAL_DRAFTS = {"ngram": 12, "mtp": 3, "draft": 4}
_VLLM_METHODS = {"deepseek_mtp": "mtp", "draft_model": "draft"}
_SPECULATIVE_KEYS = {
    "method": "method",
    "model": "draft_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_min": None,
    "prompt_lookup_max": None,
}
_BLOCK_SIZE = Rule(
    "16, 32, 64, 128 or 256", lambda x: integer().holds(x) and x in (16, 32, 64, 128, 256)
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model is meant, and in what form: for running it and for building from it."""

    precision: Precision | None = option(
        one_of(Precision),
        "How weights are stored. Default: int4 on a CPU; on a GPU, and for ONNX, the model's own.",
        short="-p",
    )
    device: Device = option(one_of(Device), "Where the model runs.", "auto", short="-e")
    threads: int | None = option(
        integer(1, 1024), "CPU threads. Default: the fast physical cores that may be used."
    )
    revision: str | None = option(TEXT, "A branch, tag or commit on the Hub.")
    chat_template: str | None = option(
        TEXT, "A template in place of the model's: a file, Jinja text, or text with {input}."
    )
    max_model_len: int | None = option(
        integer(2), "The context in tokens. Default: the model's, or as much as memory holds."
    )
    load_format: LoadFormat = option(
        one_of(LoadFormat), "dummy runs the model's shapes with random weights.", "auto"
    )
    quantizer: Quantizer | None = option(
        one_of(Quantizer),
        "search (the default) needs no data; gptq loses least and takes minutes; rtn is the "
        "published folders' plain rounding.",
    )
    quant_block_size: int | None = option(_BLOCK_SIZE, "Weights that share a scale. Default: 32.")
    quant_asymmetric: bool = option(FLAG, "Give each block a zero point.", False)
    calibration: str | None = option(
        TEXT, "A file of text or JSON Lines for gptq. Default: text that the model writes."
    )
    calibration_tokens: int = option(integer(2), "How much of that text gptq uses.", 16384)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions):
    """How a model is run: the keyword arguments of `LLM`."""

    runner: RunnerName | None = option(one_of(RunnerName), "What computes it. Default: by device.")
    genai_overlay: Mapping[str, Any] | None = option(
        OBJECT, "JSON to lay over an ONNX folder's genai_config.json."
    )
    max_num_seqs: int = option(integer(1, 4096), "The most requests that run at once.", 64)
    max_num_batched_tokens: int = option(integer(1, 65536), "The most tokens in one step.", 256)
    kv_cache_memory: int | None = option(
        integer(1), "Bytes for the KV cache, taken as used. Default: most of the free memory."
    )
    kv_cache_dtype: CacheType = option(
        one_of(CacheType), "fp8 halves the KV cache. The others leave it at 16 bits.", "auto"
    )
    enable_prefix_caching: bool = option(FLAG, "Reuse the cache of earlier prompts.", True)
    gpu_memory_utilization: float | None = option(
        number(0, 1, above=True), "The share of a GPU's memory to fill. Default: 0.9."
    )
    enforce_eager: bool = option(FLAG, "On a GPU, replay no graphs and overlap no steps.", False)
    method: Method | None = option(
        one_of(Method),
        "What drafts tokens for the model to check: the text so far, R1's MTP layer, or "
        "--draft-model. The reply stays the same. Default: ngram on a CPU.",
    )
    draft_model: str | None = option(TEXT, "A smaller model with the same tokenizer.")
    num_speculative_tokens: int | None = option(
        integer(1, 32), "The most drafts in a step; fewer are made if that is faster."
    )
    speculative_config: Mapping[str, Any] | None = option(OBJECT, "The last three, in vLLM's JSON.")
    tensor_parallel_size: int = option(
        integer(1, 1024), "Devices that share each layer; on a CPU, processes.", 1, short="-tp"
    )
    data_parallel_size: int = option(integer(1, 1024), "Whole replicas.", 1, short="-dp")
    enable_expert_parallel: bool = option(FLAG, "Give each of -tp's ranks whole experts.", False)
    enable_dp_attention: bool = option(
        FLAG, "Give each of -tp's ranks its own requests and cache; they share only experts.", False
    )
    moe_dispatch: Dispatch | None = option(
        one_of(Dispatch), "How tokens travel to their experts. Default: $ATOM_MORI_FP4_DISPATCH."
    )
    moe_combine: Combine | None = option(
        one_of(Combine), "How the results travel back. Default: $ATOM_MORI_COMBINE_QUANT."
    )
    ray_address: str | None = option(TEXT, "Place ranks and replicas on this Ray cluster.")
    rank_timeout: float = option(number(1, 1e6), "Seconds for a rank's step, or it has hung.", 60.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_drafting()
        self._settle_ranks()
        super().__post_init__()  # again, for what came from vLLM's JSON or ATOM's variables

    @property
    def exchanges(self) -> bool:
        """Whether ranks have their own tokens, which travel to their experts."""
        return self.enable_dp_attention and self.tensor_parallel_size > 1

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    @property
    def most_drafts(self) -> int:
        """For one sequence in one step, by the method that is set."""
        usual = _USUAL_DRAFTS.get(self.method or "none", 0)
        return usual and (self.num_speculative_tokens or usual)

    def _settle_ranks(self) -> None:
        if self.tensor_parallel_size > 1:
            if self.runner not in (None, "torch"):
                raise InputError(f"-tp needs the torch runner, not {self.runner}. -dp takes any.")
            object.__setattr__(self, "runner", "torch")
        elif self.enable_expert_parallel or self.enable_dp_attention:
            raise InputError("Experts are shared among the ranks of -tp. Give it a size above 1.")
        if self.exchanges:
            dispatch = "fp4" if os.environ.get("ATOM_MORI_FP4_DISPATCH") == "1" else None
            combine = os.environ.get("ATOM_MORI_COMBINE_QUANT") or None
            object.__setattr__(self, "moe_dispatch", self.moe_dispatch or dispatch)
            object.__setattr__(self, "moe_combine", self.moe_combine or combine)
        elif self.moe_dispatch == "fp4" or self.moe_combine == "fp8_blockwise":
            raise InputError("Tokens travel to their experts only with --enable-dp-attention.")

    def _settle_drafting(self) -> None:
        for key, value in (self.speculative_config or {}).items():
            if key not in _SPECULATIVE_KEYS:
                known = ", ".join(_SPECULATIVE_KEYS)
                raise InputError(f"speculative_config has {key!r}, but takes only {known}.")
            name = _SPECULATIVE_KEYS[key]
            value = _VLLM_METHODS.get(str(value), value) if name == "method" else value
            if name is None:
                log.info("speculative_config's %s has no effect: matches of any length count.", key)
            elif getattr(self, name) not in (None, value):
                raise InputError(f"{name} is given twice, and differently. Keep one.")
            else:
                object.__setattr__(self, name, value)
        if self.draft_model is not None:
            if self.method not in (None, "draft"):
                raise InputError(f"The method {self.method} takes no draft model. Drop one.")
            object.__setattr__(self, "method", "draft")
