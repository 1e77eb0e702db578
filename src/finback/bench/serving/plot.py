"""Plots throughput against latency, with a point for each concurrency."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from finback.bench.serving.bench import Run
from finback.bench.serving.metrics import pooled
from finback.bench.serving.results import prepare_folder
from finback.errors import FinbackError, InputError
from finback.files import storage

_PANELS = {"ttft": "time to first token", "tpot": "time per output token", "e2el": "whole request"}


class Plot:
    """A plot that is created before the runs, so that a missing library or bad path fails early."""

    def __init__(self, file: str) -> None:
        self.path = Path(file).expanduser()
        self._format = self.path.suffix.lower().lstrip(".")
        if self._format not in ("png", "svg", "pdf"):
            raise InputError(f"--plot takes a file that ends in .png, .svg or .pdf, not {file}.")
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise FinbackError("--plot needs matplotlib: pip install matplotlib") from None
        prepare_folder(self.path)
        self.figure = Figure(figsize=(12, 4), layout="constrained")

    def draw(self, runs: Sequence[Run]) -> None:
        ordered = sorted(runs, key=lambda run: run.result["max_concurrency"] or 0)
        panels = self.figure.subplots(1, len(_PANELS), sharey=True)
        for axes, (metric, title) in zip(panels, _PANELS.items(), strict=True):
            points = {
                _label(run): (statistics.median(values), run.result["output_throughput"])
                for run in ordered
                if (values := pooled(run.records, metric))
            }
            axes.plot(*zip(*points.values(), strict=True), marker="o")
            for label, point in points.items():
                axes.annotate(label, point, xytext=(6, -12), textcoords="offset points")
            axes.update_datalim([(0, 0)])
            axes.margins(0.1)
            axes.set(xlabel=f"Median {title} (ms)", xlim=(0, None))
            axes.grid(alpha=0.3)
        panels[0].set(ylabel="Output tokens per second", ylim=(0, None))
        model = Path(runs[0].result["model_id"]).name
        self.figure.suptitle(f"{model}, by concurrency", parse_math=False)
        with storage.write_whole(self.path) as file:
            self.figure.savefig(file, format=self._format, dpi=150)


def _label(run: Run) -> str:
    failed = run.result["failed"]
    return f"{run.result['max_concurrency'] or 'all'}" + (f" ({failed} failed)" if failed else "")
