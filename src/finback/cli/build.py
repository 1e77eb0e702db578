"""The `finback build` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from finback.cli import options
from finback.cli.help import Sectioned
from finback.cli.spellings import spread
from finback.files.storage import format_size
from finback.options import BuildOptions, ModelOptions
from finback.options.foreign.genai import build_option

_EXTRA = "--extra-options"


class Command(Sectioned):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, spread(args, {_EXTRA: r".+=.*"}))


@options.with_options
def command(
    what: ModelOptions,
    how: BuildOptions,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    model: options.ModelArgument = None,
    model_flag: Annotated[
        str | None, typer.Option("--model", "--model-name", "-m", help="MODEL, as a flag.")
    ] = None,
    input_folder: Annotated[
        str | None, typer.Option("--input", "-i", help="A model's folder; it wins over -m.")
    ] = None,
    provider: Annotated[str | None, typer.Option("--execution-provider", hidden=True)] = None,
    cache_dir: Annotated[
        Path | None, typer.Option("--cache-dir", "-c", help="Where downloads go.")
    ] = None,
    extra_options: Annotated[
        list[str] | None,
        typer.Option(_EXTRA, metavar="KEY=VALUE ...", help="Options of GenAI's own builder."),
    ] = None,
) -> None:
    """Write an ONNX Runtime GenAI folder."""
    chosen = what.updated(device=provider or what.device).chosen() | how.chosen()
    for entry in extra_options or ():
        chosen |= build_option(entry)
    name = options.one_model(model, input_folder or model_flag)

    from huggingface_hub import constants

    from finback.api.building import build
    from finback.cli.display import note

    if cache_dir:
        constants.HF_HUB_CACHE = str(cache_dir.expanduser().resolve())
    folder = build(name, output, **chosen)
    note(f"Wrote {folder} ({format_size(sum(file.stat().st_size for file in folder.iterdir()))}).")
