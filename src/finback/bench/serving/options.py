"""The options of a load test, in benchmark_serving's spellings."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from finback.errors import InputError
from finback.options.base import Options, option

Backend = Literal["vllm", "openai", "sglang", "openai-chat"]
Dataset = Literal["random"]

METRICS = ("ttft", "tpot", "itl", "e2el")


@dataclass(frozen=True, kw_only=True)
class Target(Options):
    """The options that say which server to test and how to call it."""

    backend: Backend = option("openai-chat sends chats; the others all send completions.", "vllm")
    base_url: str | None = option("The server's URL. It wins over --host and --port.")
    host: str = option("The server's host.", "127.0.0.1")
    port: int = option("The server's port.", 8000, ge=1, le=65535)
    endpoint: str | None = option("The route. Default: the backend's own, under /v1.")
    api_key: str | None = option("The server's key. For OPENAI_BASE_URL: OPENAI_API_KEY.")
    tokenizer: str | None = option("Whose tokenizer makes the prompts. Default: MODEL's.")
    timeout: float = option("Seconds that a request may take.", 3600.0, gt=0, le=1e6)
    profile: bool = option("Call /start_profile and /stop_profile around each run.", False)

    @property
    def url(self) -> str:
        host = f"[{self.host.strip('[]')}]" if ":" in self.host else self.host
        return self.base_url or f"http://{host}:{self.port}"

    @property
    def chat(self) -> bool:
        return self.backend == "openai-chat"


@dataclass(frozen=True, kw_only=True)
class Load(Options):
    """The options that say what requests are sent and when."""

    dataset_name: Dataset = option("Prompts are random tokens.", "random")
    random_input_len: int = option("The most tokens in a prompt.", 1024, ge=1)
    random_output_len: int = option("The most tokens in a reply.", 128, ge=1)
    random_range_ratio: float = option(
        "Lengths run from this share of the most up to the most.", 1.0, ge=0, le=1
    )
    random_prefix_len: int = option("More tokens, which all prompts begin with.", 0, ge=0)
    use_chat_template: bool = option("Put each prompt in the model's template.", False)
    num_prompts: int = option("Requests in each run.", 1000, ge=1)
    max_concurrency: list[str] | None = option(
        "The most requests at once. Several, such as 1,4,16, give a run each."
    )
    request_rate: float = option("Requests per second; inf sends all at once.", math.inf, gt=0)
    burstiness: float = option("1 is Poisson arrivals; less is burstier.", 1.0, gt=0)
    ignore_eos: bool = option("Have the server go on past the model's end marker.", False)
    seed: int = option("The same seed gives the same prompts and arrivals.", 0, ge=0)
    num_warmups: int = option("How often the first prompt is sent untimed.", 1, ge=0)

    def concurrencies(self) -> list[int | None]:
        words = _words(",".join(self.max_concurrency or ()))
        if self.max_concurrency and not (words and all(w.isdecimal() and int(w) for w in words)):
            given = " ".join(self.max_concurrency)
            raise InputError(f"--max-concurrency takes whole numbers above 0, not {given!r}.")
        return list(dict.fromkeys(map(int, words))) or [None]


@dataclass(frozen=True, kw_only=True)
class Reporting(Options):
    """The options that say which metrics are reported and where they are saved."""

    percentile_metrics: str = option("Some of ttft,tpot,itl,e2el.", "ttft,tpot,itl")
    metric_percentiles: str = option("Percentiles of those, such as 50,90,99.", "99")
    goodput: list[str] | None = option(
        "Limits in ms that a good request meets: ttft:500 tpot:50 e2el:9000."
    )
    save_result: bool = option("Write each run's result as JSON.", False)
    save_detailed: bool = option("Add each request's lengths, times and text.", False)
    result_dir: str | None = option("The folder for results. Default: the current one.")
    result_filename: str | None = option("Default: from the settings and the time.")
    metadata: list[str] | None = option("KEY=VALUE pairs to add to the result.")
    plot: str | None = option("Draw throughput against latency in this PNG, SVG or PDF.")
    disable_tqdm: bool = option("Show no progress bar.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for read in (self.metrics, self.percentiles, self.limits, self.notes):
            read()  # so that a mistake is reported before the run

    @property
    def saves(self) -> bool:
        return bool(self.save_result or self.result_dir or self.result_filename)

    def metrics(self) -> list[str]:
        names = _words(self.percentile_metrics.lower())
        if unknown := [name for name in names if name not in METRICS]:
            raise InputError(f"--percentile-metrics takes {', '.join(METRICS)}, not {unknown[0]}.")
        return [name for name in METRICS if name in names]

    def percentiles(self) -> list[float]:
        advice = "--metric-percentiles takes numbers from 0 to 100"
        return [_number(word, 100, advice) for word in _words(self.metric_percentiles)]

    def limits(self) -> dict[str, float]:
        """The latency limit of each metric for goodput, in milliseconds."""
        advice, limits = "--goodput takes ttft:MS, tpot:MS and e2el:MS", {}
        for word in _words(",".join(self.goodput or ())):
            name, _, value = word.lower().partition(":")
            if name not in ("ttft", "tpot", "e2el") or not value:
                raise InputError(f"{advice}, not {word}.")
            limits[name] = _number(value, math.inf, advice)
        return limits

    def notes(self) -> dict[str, str]:
        pairs = [word.partition("=") for word in self.metadata or ()]
        if odd := ["".join(pair) for pair in pairs if not (pair[0].strip() and pair[1])]:
            raise InputError(f"--metadata takes KEY=VALUE, not {odd[0]}.")
        return {key.strip(): value.strip() for key, _, value in pairs}


def _words(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def _number(word: str, most: float, advice: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise InputError(f"{advice}, not {word}.")
    return value
