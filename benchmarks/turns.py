"""Times engines in turns, since a shared machine's speed drifts from one minute to the next."""

import statistics
from collections.abc import Callable, Mapping

from benchmarks.workspace import say


def spread(values: list[float], digits: int = 1) -> str:
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def take_turns(
    title: str, runs: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
        say(f"{title}: " + ", ".join(f"{name} {own[-1]:.2f}" for name, own in results.items()))
    return results


def ratio(values: list[float], others: list[float]) -> float:
    """Returns the median of the ratios in each round."""
    return statistics.median(a / b for a, b in zip(values, others, strict=True))
