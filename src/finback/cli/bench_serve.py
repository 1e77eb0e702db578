"""The `finback bench serve` command."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finback.bench.serving.options import Load, Reporting, Target
from finback.cli import options
from finback.cli.help import Sectioned
from finback.cli.spellings import spread
from finback.errors import FinbackError

if TYPE_CHECKING:
    from finback.bench.serving.bench import Run

# Flags that take several words, as under argparse, and what those words look like.
_LISTS = {"--max-concurrency": r"[\d,]+", "--goodput": r"\w+:[\d.]+", "--metadata": r"[^-].*=.*"}

_TOTALS = {
    "Completed": "completed",
    "Failed": "failed",
    "Duration (s)": "duration",
    "Input tokens": "total_input_tokens",
    "Tokens found cached": "total_cached_tokens",
    "Output tokens": "total_output_tokens",
    "Requests/s": "request_throughput",
    "Good requests/s": "request_goodput:",
    "Output tokens/s": "output_throughput",
    "Total tokens/s": "total_token_throughput",
    "Mean concurrency": "concurrency",
    "Accept length": "accept_length",
    "Acceptance rate": "acceptance_rate",
}
_CAUSES_SHOWN = 5


class Command(Sectioned):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, spread(args, _LISTS))


@options.with_options
def command(
    target: Target,
    load: Load,
    reporting: Reporting,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Default: the one that the server lists."),
    ] = None,
    model_flag: options.ModelFlag = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name in requests. Default: MODEL.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Load-test any OpenAI server, with benchmark_serving's flags and metrics."""
    import asyncio

    from finback.bench.serving.bench import bench
    from finback.bench.serving.plot import Plot
    from finback.bench.serving.results import Results
    from finback.cli.display import note

    if trust_remote_code:
        note("--trust-remote-code is not needed: no code from a model is ever run.")
    several = len(load.concurrencies()) > 1
    plot = Plot(reporting.plot) if reporting.plot else None
    results = Results(reporting, several=several) if reporting.saves else None
    runs: list[Run] = []

    async def measure() -> None:
        name = options.one_model(model, model_flag, "") or None
        async for run in bench(name, served_model_name, target, load, reporting):
            runs.append(run)
            if results:
                note(f"Saved {results.save(run.result)}")

    try:
        asyncio.run(measure())
    finally:  # keeps the finished runs even if a later one fails
        if runs and as_json:
            print(json.dumps({"runs": [r.result for r in runs]} if several else runs[0].result))
        elif runs:
            _print_table([run.result for run in runs], reporting)
        if runs and plot:
            plot.draw(runs)
            note(f"Saved {plot.path}")
    _raise_failures(runs)


def _print_table(results: list[dict[str, Any]], reporting: Reporting) -> None:
    from finback.cli.tables import print_table

    keys = {name: key for name, key in _TOTALS.items() if any(r[key] is not None for r in results)}
    for metric in reporting.metrics():
        for name in ("mean", "median", *(f"p{p:g}" for p in reporting.percentiles())):
            keys[f"{name.title()} {metric.upper()} (ms)"] = f"{name}_{metric}_ms"
    print(f"{results[0]['model_id']}, {results[0]['num_prompts']} requests\n")
    headings = ["Max concurrency", *(str(r["max_concurrency"] or "none") for r in results)]
    print_table(headings, [(name, *(_cell(r[key]) for r in results)) for name, key in keys.items()])


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _raise_failures(runs: "list[Run]") -> None:
    causes = sum((Counter(run.result["failures"]) for run in runs), Counter[str]())
    if causes:
        total = sum(len(run.records) for run in runs)
        lines = [f"\n  {count} x {cause}" for cause, count in causes.most_common(_CAUSES_SHOWN)]
        raise FinbackError(
            f"{causes.total()} of {total} requests failed, and the figures leave them out. "
            f"The server's log may say more.{''.join(lines)}"
        )
