"""The options of a model and of a request, declared once for Python, the shell and HTTP."""

import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from finback.errors import InputError

log = logging.getLogger(__name__)

Precision = Literal["int4", "int8", "fp16", "bf16", "fp32"]
Device = Literal["auto", "cpu", "cuda", "rocm", "dml", "qnn"]
RunnerName = Literal["native", "torch", "onnxruntime"]
LoadFormat = Literal["auto", "dummy"]
Quantizer = Literal["search", "rtn", "gptq"]
CacheType = Literal["auto", "bf16", "fp16", "bfloat16", "float16", "fp8", "fp8_e4m3"]
Method = Literal["ngram", "mtp", "draft", "none"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Dispatch = Literal["bf16", "fp4"]
Combine = Literal["bf16", "none", "fp8_blockwise"]
Think = Literal["show", "hide", "off"]


_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768}
_VLLM_METHODS = {"deepseek_mtp": "mtp", "draft_model": "draft"}
_SPECULATIVE_KEYS = {
    "method": "method",
    "model": "draft_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_min": None,
    "prompt_lookup_max": None,
}


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def number(low: float, high: float, *, above: bool = False) -> Rule:
    wanted = f"a number above {low:g} and up to" if above else f"a number from {low:g} to"
    return Rule(
        f"{wanted} {high:g}",
        lambda x: _is(x, Real) and low <= x <= high and not (above and x == low),
    )


def integer(low: float = -math.inf, high: float = math.inf) -> Rule:
    bounds = f" from {low} to {high}" if high < math.inf else f" of {low} or more"
    return Rule(
        "a whole number" + bounds * (low > -math.inf),
        lambda x: _is(x, Integral) and low <= x <= high,
    )


def one_of(choices: Any) -> Rule:
    return Rule("one of " + ", ".join(get_args(choices)), lambda x: x in get_args(choices))


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _each(items: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(items, list | tuple) and all(map(holds, items))


FLAG = Rule("true or false", lambda x: isinstance(x, bool))
TEXT = Rule("text", lambda x: isinstance(x, str | os.PathLike))
STRINGS = Rule(
    "a string or a list of strings, none of them empty",
    lambda x: _each([x] if isinstance(x, str) else x, lambda s: isinstance(s, str) and s != ""),
)
OBJECT = Rule("a JSON object", lambda x: isinstance(x, dict))
OBJECTS = Rule("a list of JSON objects", lambda x: _each(x, lambda item: isinstance(item, Mapping)))
SCHEMA = Rule(
    "a JSON schema or a pydantic class",
    lambda x: isinstance(x, Mapping) or hasattr(x, "model_json_schema"),
)
CHOICES = Rule(
    "a list of strings, none of them empty",
    lambda x: _each(x, lambda text: isinstance(text, str) and text != "") and len(x) > 0,
)
TOOL_CHOICE = Rule("auto, none, required or a function", lambda x: isinstance(x, str | Mapping))
NAMES = Rule("a list of names", lambda x: _each(x, lambda name: isinstance(name, str)))
WORD = Rule("one word", lambda x: isinstance(x, str) and x.isascii() and x.isidentifier())
ONNX_NAME = Rule(
    "a file's name that ends in .onnx",
    lambda x: isinstance(x, str) and bool(re.fullmatch(r"\w[\w. -]*\.onnx", x)),
)
BLOCK_SIZE = Rule(
    "16, 32, 64, 128 or 256", lambda x: _is(x, Integral) and x in (16, 32, 64, 128, 256)
)
TOKENS = Rule("a list of token ids", lambda x: _each(x, integer(0).holds))
BIASES = Rule(
    "a mapping from token ids to numbers from -100 to 100",
    lambda x: (
        isinstance(x, Mapping)
        and all(integer(0).holds(k) and number(-100, 100).holds(v) for k, v in x.items())
    ),
)


def option(rule: Rule, help: str, default: Any = None, short: str | None = None) -> Any:
    return field(default=default, metadata={"rule": rule, "help": help, "short": short})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its rule."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, rule = getattr(self, entry.name), entry.metadata["rule"]
            if value is None:
                object.__setattr__(self, entry.name, entry.default)
            elif not rule.holds(value):
                raise InputError(f"{entry.name} must be {rule.wanted}, not {value!r}.")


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
    quant_block_size: int | None = option(BLOCK_SIZE, "Weights that share a scale. Default: 32.")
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
        super().__post_init__()

    @property
    def exchanges(self) -> bool:
        """Whether ranks have their own tokens, which travel to their experts."""
        return self.enable_dp_attention and self.tensor_parallel_size > 1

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

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """Where a server listens, and whom it answers."""

    served_model_name: Sequence[str] | None = option(
        NAMES, "The names that requests may give. Default: MODEL as typed."
    )
    host: str = option(TEXT, "The address to listen on; 0.0.0.0 is all.", "127.0.0.1")
    port: int | None = option(integer(0, 65535), "Default: 8000. 0 takes any free port.")
    server_port: int | None = option(integer(0, 65535), "The same; it wins over --port.")
    max_queue: int = option(integer(0), "The most sequences that wait, beyond which: 429.", 1024)
    api_key: Sequence[str] | None = option(
        NAMES, "A key that requests must bear. Default: $FINBACK_API_KEY or $VLLM_API_KEY."
    )
    allowed_hosts: Sequence[str] | None = option(
        NAMES, "Host names to answer to, beside loopback's. Default: any, unless on loopback."
    )
    allowed_origins: Sequence[str] | None = option(
        NAMES, "Origins whose pages may call the API, or *. Default: only the server's own."
    )
    metrics_prefix: str = option(WORD, "With vllm, that engine's dashboards work.", "finback")
    timeout_keep_alive: int = option(integer(1), "Seconds to keep an idle connection.", 75)
    shutdown_timeout: int = option(integer(0), "Seconds for replies to end after SIGTERM.", 600)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(Options):
    """How an ONNX folder is laid out."""

    pipeline: bool = option(FLAG, "Write the four stages that NPU tools start from.", False)
    filename: str = option(ONNX_NAME, "The graph's file.", "model.onnx")
    accuracy_level: int | None = option(
        integer(0, 4), "MatMulNBits' attribute. Default: 4 (int8 activations) on a CPU, else 0."
    )
    quantize_embedding: bool | None = option(FLAG, "Store the embedding at 8 bits.")
    nodes_to_exclude: Sequence[str] | None = option(
        NAMES, "A product to leave unquantised, such as /lm_head/MatMul."
    )
    prune_lm_head: bool = option(FLAG, "Give logits for the last position only.", False)
    include_hidden_states: bool = option(FLAG, "Also output the last hidden states.", False)
    num_hidden_layers: int | None = option(integer(1), "Keep only the first layers, for tests.")
    enable_cuda_graph: bool = option(FLAG, "Have GenAI replay CUDA graphs.", False)
    self_check: bool = option(FLAG, "Run the folder once, if onnxruntime is installed.", True)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How a reply is generated. A field left unset takes the model's default.

    Penalties, bias, temperature, top-k, top-p and min-p apply in that order.
    """

    max_tokens: int | None = option(
        integer(1), "The most tokens to generate, thinking included. Default: the context's rest."
    )
    temperature: float | None = option(number(0, 100), "0 always takes the likeliest token.")
    top_k: int | None = option(integer(-1), "Draw from the k likeliest tokens; 0 or -1 is off.")
    top_p: float | None = option(
        number(0, 1, above=True), "Draw from the likeliest tokens that make up this probability."
    )
    min_p: float | None = option(
        number(0, 1), "Drop tokens below this share of the likeliest one's probability."
    )
    repetition_penalty: float | None = option(
        number(0.01, 100), "Above 1, discourages tokens of the prompt and the reply."
    )
    presence_penalty: float = option(
        number(-2, 2), "Taken off the logit of each token already in the reply.", 0.0
    )
    frequency_penalty: float = option(number(-2, 2), "The same, once for each occurrence.", 0.0)
    logit_bias: Mapping[int, float] | None = option(
        BIASES, 'Added to logits, by token id: {"1234": -100}.'
    )
    logprobs: int | None = option(
        integer(0, 1000), "Report each token's log-probability, and so many of the likeliest."
    )
    prompt_logprobs: int | None = option(
        integer(0, 1000), "The same for the prompt. If both are given, logprobs sets the number."
    )
    seed: int | None = option(integer(), "The same seed gives the same reply.")
    stop: str | Sequence[str] | None = option(STRINGS, "End the answer before this text.")
    stop_token_ids: Sequence[int] | None = option(TOKENS, "End the reply at this token.")
    ignore_eos: bool = option(FLAG, "Go on past the model's end marker.", False)
    truncate_prompt_tokens: int | None = option(
        integer(1), "Keep only so many of the prompt's last tokens."
    )
    do_sample: bool | None = option(FLAG, "Off is temperature 0.")
    min_length: int | None = option(
        integer(0), "Allow no end before so many tokens, prompt included."
    )
    max_length: int | None = option(integer(1), "The most tokens, prompt included.")
    no_repeat_ngram_size: int | None = option(
        integer(0), "Let no run of so many tokens come twice."
    )
    num_beams: int | None = option(integer(1, 32), "Above 1, search with so many beams.")
    num_return_sequences: int | None = option(integer(1, 32), "How many of the beams to return.")
    length_penalty: float | None = option(
        number(-10, 10), "A beam scores its log-probability over its length to this power."
    )
    early_stopping: bool | None = option(FLAG, "End the search once enough beams have ended.")
    diversity_penalty: float | None = option(number(-100, 100), "Has no effect, as in GenAI.")
    think: Think = option(
        one_of(Think), "Show the thinking, hide it, or have the model answer without any.", "show"
    )
    think_budget: int | None = option(
        integer(0), "Close the thought by so many tokens, at a sentence's end if one is near."
    )
    think_seconds: float | None = option(number(0, 1e6, above=True), "The same by the clock.")
    reasoning_effort: Effort | None = option(
        one_of(Effort), "A budget by name: 0, 256, 1,024, 4,096, 16,384, 32,768 tokens, or any."
    )
    close_loops: bool = option(FLAG, "Close a thought that repeats itself.", True)
    json_schema: Any = option(SCHEMA, "Hold the answer to this JSON schema; the thought is free.")
    regex: str | None = option(TEXT, "Hold the answer to this regular expression.")
    choice: Sequence[str] | None = option(CHOICES, "Hold the answer to one of these texts.")
    tools: Sequence[Mapping[str, Any]] | None = option(
        OBJECTS, "Functions that the model may call, in OpenAI's form."
    )
    tool_choice: str | Mapping[str, Any] | None = option(
        TOOL_CHOICE, "auto (the default), none, required, or the name of a function."
    )
    parallel_tool_calls: bool = option(FLAG, "Allow several calls in one reply.", True)
    votes: int = option(
        integer(1, 128), "Sample so many replies, and give the commonest answer.", 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(form is not None for form in (self.json_schema, self.regex, self.choice)) > 1:
            raise InputError("An answer has one form: give json_schema, regex or choice.")
        if self.budget == 0:
            object.__setattr__(self, "think", "off")

    @property
    def budget(self) -> int | None:
        """In tokens of thought."""
        named = _BUDGETS.get(self.reasoning_effort or "max")
        return min((n for n in (self.think_budget, named) if n is not None), default=None)

    @property
    def formats(self) -> bool:
        return (self.json_schema, self.regex, self.choice) != (None, None, None)

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"
