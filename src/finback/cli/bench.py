"""The `finback bench` command."""

import json
from dataclasses import asdict, replace
from typing import Annotated

import typer

from finback.cli import bench_serve, options
from finback.cli.help import Sectioned
from finback.files.storage import format_size
from finback.options import LoadOptions

app = typer.Typer(help="Measure speed.", no_args_is_help=True)


@app.command(cls=Sectioned)
@options.with_options
def speed(
    load: LoadOptions,
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    prefill: Annotated[
        list[int] | None, typer.Option(min=1, help="A prompt length to time. Repeatable.")
    ] = None,
    depth: Annotated[
        list[int] | None, typer.Option(min=0, help="A context length to decode at. Repeatable.")
    ] = None,
    streams: Annotated[
        list[int] | None, typer.Option(min=1, help="A number of streams at once. Repeatable.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode in each run.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each row.")] = 3,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure tokens per second here. By default: prefill 512, depth 0 and 16 streams."""
    from finback.bench.speed import measure_speed
    from finback.cli.display import note
    from finback.cli.tables import print_table

    if not (prefill or depth or streams):
        prefill, depth, streams = [512], [0], [16]
    name = options.one_model(model, model_flag, options.DEFAULT_MODEL)
    if load.method is None:  # replies to random prompts loop, which would flatter a drafter
        load = replace(load, method="none")
    with options.open_lazily(name, load) as llm:
        report = measure_speed(
            llm,
            prefill=prefill or [],
            depths=depth or [],
            streams=streams or [],
            tokens=tokens,
            repeats=repeats,
            announce=lambda work: note(f"Measuring {work}"),
        )
    if as_json:
        print(json.dumps(asdict(report)))
        return
    print(f"{report.model}, {report.precision}, drafting: {report.method}")
    print(f"{report.cpu}, {report.instruction_set}, {report.threads} threads\n")
    rows = [
        (
            row.work,
            f"{row.median:.1f}",
            f"{row.least:.1f} to {row.most:.1f}",
            f"{row.bandwidth_share:.0%}" if row.bandwidth_share else "",
        )
        for row in report.rows
    ]
    print_table(("Schedule", "Tokens/s", "Range", "Of bandwidth"), rows)
    print(f"\nMemory bandwidth {format_size(report.bandwidth)}/s")
    print(f"Peak memory {format_size(report.peak_memory)}")


app.command("serve", cls=bench_serve.Command)(bench_serve.command)
