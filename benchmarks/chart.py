"""Charts decode speed against context depth."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from finback import machine

COLOURS = {"Finback": "#0b6bcb", "llama.cpp": "#c2570c", "onnxruntime-genai": "#6b7280"}


def draw(rates: Mapping[int, Mapping[str, list[float]]], file: Path) -> None:
    """Draws the median rates, with a band from the slowest round to the fastest."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, depths = figure.subplots(), sorted(rates)
    for name, colour in COLOURS.items():
        low, middle, high = (
            [f(rates[d][name]) for d in depths] for f in (min, statistics.median, max)
        )
        axes.plot(depths, middle, "o-", color=colour, label=name)
        axes.fill_between(depths, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set_xticks(depths, [f"{depth:,}" for depth in depths])
    axes.set(xlabel="Tokens in the context", ylabel="Tokens per second", ylim=(0, None))
    axes.set_title(f"Decoding the 1.5B's shapes in int4 ({machine.cpu_name()})", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "finback"}):
        figure.savefig(file, metadata={"Date": None})
