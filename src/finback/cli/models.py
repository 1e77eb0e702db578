"""The `finback models` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from finback.cli import options
from finback.files.storage import format_size

app = typer.Typer(help="Downloads and packed copies.", no_args_is_help=True)


@app.command("list")
def list_(as_json: options.JsonFlag = False) -> None:
    """Show the short names, and what is on this machine."""
    from finback.api.library import list_models
    from finback.cli.display import note
    from finback.cli.tables import print_table

    found = list_models()
    if as_json:
        print(json.dumps([asdict(model) for model in found]))
        return
    rows = [
        (
            model.short_name or "",
            model.source,
            format_size(model.memory) if model.memory else "",
            format_size(model.downloaded) if model.downloaded else "",
            model.store or "",
            {True: "yes", False: "no", None: ""}[model.runs],
            model.head or "",
            ", ".join(f"{variant} {format_size(size)}" for variant, size in model.packed.items()),
        )
        for model in found
    ]
    print_table(("Name", "Source", "Memory", "Download", "In", "Runs", "Head", "Packed"), rows)
    for model in found:
        if model.refusal:
            note(f"{model.source} does not run: {model.refusal}")


@app.command()
def pull(
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Download a model, or bring it up to date, so that it works offline."""
    from finback.api.library import pull_model
    from finback.cli.display import note

    note(f"{pull_model(options.one_model(model, model_flag), revision)} is ready.")


@app.command()
def rm(
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    packed_only: Annotated[bool, typer.Option("--packed-only", help="Keep the download.")] = False,
) -> None:
    """Remove a model's packed copies and its download. Your folders and other tools' stay."""
    from finback.api.library import remove_model
    from finback.cli.display import note

    freed = remove_model(options.one_model(model, model_flag), packed_only=packed_only)
    note(f"Freed {format_size(freed)}.")
