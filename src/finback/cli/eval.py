"""The `finback eval` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from finback.cli import eval_gsm8k, options
from finback.cli.help import Sectioned
from finback.files.storage import format_size
from finback.options import LoadOptions

app = typer.Typer(help="Measure how good the answers are.", no_args_is_help=True)


@app.command(cls=Sectioned)
@options.with_options
def quality(
    load: LoadOptions,
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    data: Annotated[
        Path | None, typer.Option(help="Text or JSON Lines. Default: a built-in mixed sample.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens to score.")] = 2048,
    reference: Annotated[
        str | None, typer.Option(help="The model to compare with. Default: its unquantised self.")
    ] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure what a precision loses, beside the unquantised model."""
    from finback.cli.tables import print_table
    from finback.evals.quality import measure_quality

    with options.open_lazily(options.one_model(model, model_flag), load) as llm:
        report = measure_quality(llm, data, tokens, reference)
    scores = report.scores
    if as_json:
        fields = asdict(report)
        fields |= fields.pop("scores")
        print(json.dumps(fields))
        return
    print(f"{report.model}, {scores.tokens} tokens\n")
    exact = ("", "", f"{scores.reference_perplexity:.3f}")
    rough = (f"{scores.mean_kl:.4f}", f"{scores.same_top_token:.1%}", f"{scores.perplexity:.3f}")
    rows = [
        (report.reference_precision, format_size(report.reference_size), *exact),
        (report.precision, format_size(report.size), *rough),
    ]
    print_table(("Precision", "Size", "Mean KL", "Same top token", "Perplexity"), rows)


app.command("gsm8k", cls=Sectioned)(eval_gsm8k.command)
