"""Measures tokens per second on this machine, through the same calls that a user makes."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from finback import machine
from finback.api import LLM
from finback.errors import InputError
from finback.options import SamplingParams
from finback.runners.memory import reserve
from finback.runners.plan import Plan

_PROBE_BYTES = 1 << 30  # well past any CPU's caches


@dataclass(frozen=True)
class Row:
    """The measured speed of one workload, in tokens per second."""

    work: str
    median: float
    least: float
    most: float
    bandwidth_share: float | None = None


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    method: str  # the method of speculative decoding
    cpu: str
    instruction_set: str  # or the GPU
    threads: int
    bandwidth: float  # bytes per second
    peak_memory: int
    rows: list[Row]


class Workloads:
    """The timed workloads. Each method runs once on random tokens, and returns tokens per
    second."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._random = np.random.default_rng(0)
        self._context: list[int] = []

    def prefill(self, length: int) -> float:
        prompt = self._tokens(length)
        [reply] = self._llm.generate([prompt], _exactly(1))
        self._context = max(prompt, self._context, key=len)
        return (length - reply.usage.cached_tokens) / reply.timings.total_time

    def decode(self, depth: int, count: int) -> float:
        """Times decoding at a context depth. All depths share one cached prompt."""
        self._context += self._tokens(max(0, depth + 1 - len(self._context)))
        # A fresh last token, so that the n-gram drafter cannot recall the previous run's reply.
        prompt = self._context[: max(depth - 1, 0)] + self._tokens(1)
        [reply] = self._llm.generate([prompt], _exactly(count + 1))
        return reply.timings.tokens_per_second or 0.0

    def streams(self, streams: int, count: int, prompt: int = 1) -> float:
        """Times concurrent streams, including their prefill."""
        prompts = [self._tokens(prompt) for _ in range(streams)]
        start = time.perf_counter()
        self._llm.generate(prompts, _exactly(count))
        return streams * count / (time.perf_counter() - start)

    def _tokens(self, count: int) -> list[int]:
        return list(self._random.integers(self._llm.config.vocab_size, size=count).tolist())


def measure_speed(
    llm: LLM,
    *,
    prefill: Sequence[int],
    depths: Sequence[int],
    streams: Sequence[int],
    tokens: int,
    repeats: int,
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    longest = max([1 + tokens, *prefill, *(depth + tokens for depth in depths)]) + 1
    if longest > llm.context:
        raise InputError(
            f"The benchmark needs a context of {longest}, but the model has {llm.context}. "
            "Lower --depth, --prefill or --tokens."
        )
    work, plan = Workloads(llm), llm.plan
    work.decode(0, 2)  # loads the weights and brings them into memory

    def repeated(name: str, run: Callable[..., float], *args: int) -> tuple[str, list[float]]:
        announce(name)
        return name, [run(*args) for _ in range(repeats)]

    size = plan.size
    results = [(*repeated(f"prefill {n}", work.prefill, n), 0) for n in prefill]
    for depth in depths:
        read = size.read_per_token(depth + tokens // 2)
        results.append((*repeated(f"decode at depth {depth}", work.decode, depth, tokens), read))
    results += [(*repeated(f"{n} streams, total", work.streams, n, tokens), 0) for n in streams]

    peak = machine.peak_memory()  # before the probe adds to it
    announce("memory bandwidth")
    bandwidth = plan_bandwidth(plan)
    rows = []
    for name, rates, read in results:
        median = statistics.median(rates)
        rows.append(Row(name, median, min(rates), max(rates), median * read / bandwidth or None))
    return Report(
        llm.model.checkpoint.name,
        plan.precision,
        llm.plan.method,
        machine.cpu_name(),
        plan.device,
        plan.threads,
        bandwidth,
        peak,
        rows,
    )


def plan_bandwidth(plan: Plan) -> float:
    if not plan.gpu:
        return memory_bandwidth(plan.options.threads or plan.hardware.threads)
    from finback.runners.torch.device import open_device

    return open_device(gpu=True).bandwidth()


def memory_bandwidth(threads: int) -> float:
    """Measures the highest memory bandwidth that these threads reach, in bytes per second."""
    from finback import _core
    from finback.runners.native.tuning import tuned_patterns

    pattern = tuned_patterns(threads).few_rows
    rows = min(_PROBE_BYTES, machine.available_memory() // 2) >> 18
    data = reserve((max(rows, 1), 1 << 16), np.float32, huge_pages=True)
    data[:] = 1
    pool, isa, best = _core.Pool(threads), machine.instruction_set(), 0.0
    for _ in range(10):
        start = time.perf_counter()
        _core.stream(pool, isa, data, pattern)
        best = max(best, data.nbytes / (time.perf_counter() - start))
    return best


def _exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
