"""finback chat"""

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
) -> None:
    """Hold a conversation. MODEL defaults to r1-1.5b."""
    from finback.cli.repl import Repl, typed_lines

    if params.offers_tools:
        raise InputError("A chat here cannot give a tool's result. Use run, Python or the server.")
    name = options.one_model(model, model_flag, options.DEFAULT_MODEL)
    with options.open_lazily(name, load) as llm:
        options.check_request(llm, params)
        llm.load()
        Repl(llm, params, system).run(typed_lines(name))
