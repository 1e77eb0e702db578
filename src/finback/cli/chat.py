"""The `finback chat` command."""

from pathlib import Path
from typing import Annotated

import typer

from finback.cli import options
from finback.errors import InputError
from finback.options import LoadOptions, SamplingParams


@options.with_options
def command(
    params: SamplingParams,
    load: LoadOptions,
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    system: options.SystemFlag = None,
    resume: Annotated[
        Path | None, typer.Option(help="A saved chat to go on with. Each reply is added to it.")
    ] = None,
) -> None:
    """Hold a conversation. MODEL defaults to r1-1.5b."""
    from finback.cli.conversation import Conversation
    from finback.cli.line_editor import typed_lines
    from finback.cli.repl import COMPLETIONS, Repl

    if params.offers_tools:
        raise InputError("A chat here cannot give a tool's result. Use run, Python or the server.")
    if resume:
        Conversation.load(resume)  # a bad file is refused before the model loads
    name = options.one_model(model, model_flag, options.DEFAULT_MODEL)
    repl = Repl(options.open_for_chat(name, load, params), load, params, system)
    try:
        if resume:
            repl.resume(resume)
        repl.run(typed_lines(name, COMPLETIONS))
    finally:
        repl.llm.close()
