"""The `finback run` command."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from finback.cli import options
from finback.errors import FinbackError, InputError
from finback.options import LoadOptions, SamplingParams


@options.with_options
def command(
    params: SamplingParams,
    load: LoadOptions,
    model: options.ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The question. Piped text follows it.")
    ] = None,
    model_flag: options.ModelFlag = None,
    system: options.SystemFlag = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Answer a file of prompts: text, CSV, TSV or JSON Lines.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The column or key of that file that holds the prompts.")
    ] = None,
    results: Annotated[
        Path | None, typer.Option(help="Where those answers go. A second run goes on with it.")
    ] = None,
    stdin: Annotated[
        bool | None,
        typer.Option(help="Read standard input, or not. Default: unless it is a terminal."),
    ] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Answer one question, or a file of them. Only the answer goes to stdout.

    --think hide shows none of the thinking, and --think off has the model answer without any.
    """
    from finback.cli.display import closing_line, show_reply

    if model_flag is not None and prompt is None:
        model, prompt = None, model
    name = options.one_model(model, model_flag)
    if model is not None and prompt is None and _is_a_question(model):
        raise InputError(f'Name a model first: finback run {options.DEFAULT_MODEL} "{model}"')
    if prompts or results or prompt_column:
        if not (prompts and results) or prompt is not None:
            raise InputError("--prompts and --results go together, and in place of a PROMPT.")
        from finback.cli.batch import answer_file

        with options.open_lazily(name, load) as llm:
            params, system = llm.with_defaults(params), system or llm.defaults.system
            answer_file(
                llm, prompts, results, params, system, llm.plan.max_sequences, prompt_column
            )
        return
    messages = options.messages(system, _question(prompt, stdin))

    with options.open_lazily(name, load) as llm:
        params = llm.with_defaults(params)
        if as_json:
            reply = llm.chat(messages, params)
            print(json.dumps(reply.as_json()))
        else:
            reply = show_reply(llm, messages, params)
        closing_line(llm, reply, params)
    if reply.finish_reason == "abort":
        raise typer.Exit(130)
    if reply.error:
        raise FinbackError(reply.error)


def _is_a_question(word: str) -> bool:
    """Returns whether MODEL is really a question: it has a space, and is no existing path."""
    return " " in word and not os.path.exists(os.path.expanduser(word))  # noqa: PTH110, PTH111


def _question(prompt: str | None, stdin: bool | None) -> str:
    from finback.cli.piped import read_piped

    if prompt == "-":
        prompt, stdin = None, True
    if stdin or (stdin is None and sys.stdin and not sys.stdin.isatty()):
        piped = read_piped()
        prompt = "\n\n".join(part for part in (prompt, piped) if part and not part.isspace())
    if not prompt or prompt.isspace():
        raise InputError("There is no prompt. Give one after the model, or on standard input.")
    return prompt
