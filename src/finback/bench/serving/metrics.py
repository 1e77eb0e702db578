"""Computes latency and throughput from recorded times, counting only successful requests."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from finback.bench.serving.client import Record
from finback.bench.serving.options import METRICS, Reporting


def latencies(record: Record) -> dict[str, list[float]]:
    """Returns one request's latencies in seconds, by metric."""
    if record.error:
        return {metric: [] for metric in METRICS}
    first, last, later_tokens = record.times[0], record.times[-1], (record.output_tokens or 0) - 1
    return {
        "ttft": [first],
        "tpot": [(last - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [after - before for before, after in pairwise(record.times)],
        "e2el": [last],
    }


def pooled(records: Sequence[Record], metric: str) -> list[float]:
    """Returns one metric's values from all requests, in milliseconds."""
    return [1000 * value for record in records for value in latencies(record)[metric]]


def summarize(records: Sequence[Record], duration: float, reporting: Reporting) -> dict[str, Any]:
    done = [record for record in records if not record.error]
    inputs = sum(record.input_tokens for record in done)
    outputs = sum(record.output_tokens or 0 for record in done)
    limits = reporting.limits()
    good = sum(_meets(record, limits) for record in done)
    figures = {
        "duration": duration,
        "completed": len(done),
        "failed": len(records) - len(done),
        "failures": dict(Counter(str(r.error) for r in records if r.error).most_common()),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(record.cached_tokens for record in done),
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "request_goodput:": good / duration if limits else None,  # the colon is benchmark_serving's
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "concurrency": sum(record.times[-1] for record in done) / duration,
    }
    for metric in reporting.metrics():
        spread = _statistics(pooled(done, metric), reporting.percentiles())
        figures |= {f"{name}_{metric}_ms": value for name, value in spread.items()}
    return figures


def details(records: Sequence[Record]) -> dict[str, Any]:
    """Returns the details of each request, in the order in which they were made."""
    return {
        "input_lens": [record.input_tokens for record in records],
        "output_lens": [0 if record.error else record.output_tokens for record in records],
        "ttfts": [sum(latencies(record)["ttft"], 0.0) for record in records],
        "itls": [latencies(record)["itl"] for record in records],
        "generated_texts": ["".join(record.pieces) for record in records],
        "errors": [str(record.error or "") for record in records],
    }


def acceptance(before: dict[str, Any], after: dict[str, Any]) -> dict[str, float | None]:
    """Computes a run's draft acceptance from /debug/mtp_stats before and after it."""
    try:
        drafted, accepted, steps = (
            late - early for early, late in zip(_drafts(before), _drafts(after), strict=True)
        )
        return {"accept_length": 1 + accepted / steps, "acceptance_rate": accepted / drafted}
    except (AttributeError, TypeError, ZeroDivisionError):
        return {"accept_length": None, "acceptance_rate": None}


def _drafts(stats: dict[str, Any]) -> tuple[int, int, int]:
    steps = sum(stats.get("distribution", {}).values())
    return stats.get("total_draft_tokens", 0), stats.get("total_accepted_tokens", 0), steps


def _meets(record: Record, limits: dict[str, float]) -> bool:
    return all(value <= most for name, most in limits.items() for value in pooled([record], name))


def _statistics(values: list[float], percentiles: list[float]) -> dict[str, float | None]:
    """Computes summary statistics. Without values they are None, as 0 would look fast."""
    names = ["mean", "median", "std", *(f"p{percentile:g}" for percentile in percentiles)]
    if not values:
        return dict.fromkeys(names)
    found = [np.mean(values), np.median(values), np.std(values)]
    found += [np.percentile(values, percentile) for percentile in percentiles]
    return {name: float(value) for name, value in zip(names, found, strict=True)}
