"""finback serve"""

from functools import partial
from typing import Any

from finback.cli import options
from finback.cli.help import Sectioned
from finback.options import LoadOptions, ServeOptions
from finback.options.foreign import vllm


class Command(Sectioned):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, vllm.serve_arguments(args))


@options.with_options
def command(
    where: ServeOptions,
    load: LoadOptions,
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
) -> None:
    """Serve the OpenAI API and a web chat."""
    from finback.server.serving import serve

    name = options.one_model(model, model_flag, options.DEFAULT_MODEL)
    serve(partial(options.open_lazily, name, load), where)
