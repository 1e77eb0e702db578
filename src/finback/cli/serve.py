"""finback serve"""

import logging
from functools import partial
from typing import Any

import typer

from finback.cli import options
from finback.cli.help import Sectioned
from finback.params import LoadOptions, ServeOptions

log = logging.getLogger(__name__)

_COMPILES = "nothing is compiled, and GPU graphs are captured unless --enforce-eager is given"

# Flags of ATOM and vLLM that there is no need of: whether each takes a value, and why not.
_NEEDLESS = {
    "--trust-remote-code": (False, "no code from a model is ever run"),
    "--reasoning-parser": (True, "the reasoning is always split from the answer"),
    "--enable-reasoning": (False, "the reasoning is always split from the answer"),
    "--tool-call-parser": (True, "tool calls are always parsed"),
    "--enable-auto-tool-choice": (False, "tool calls are always parsed"),
    "--enable-chunked-prefill": (False, "prompts always go in chunks"),
    "--no-enable-chunked-prefill": (False, "--max-num-batched-tokens sets the size of a chunk"),
    "--long-prefill-token-threshold": (True, "--max-num-batched-tokens sets the size of a chunk"),
    "--block-size": (True, "each runner has its own size of page"),
    "--disable-log-requests": (False, "prompts are never logged"),
    "--level": (True, _COMPILES),
    "--compilation-config": (True, _COMPILES),
    "--cudagraph-mode": (True, _COMPILES),
    "--cudagraph-capture-sizes": (True, _COMPILES),
}


class Command(Sectioned):
    """Takes the needless flags off the command line, each with a notice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kept, rest = [], iter(args)
        for argument in rest:
            typed, equals, _ = argument.partition("=")
            flag = typed.replace("_", "-")
            if flag == "--load-dummy":
                kept.append("--load-format=dummy")
            elif flag in _NEEDLESS:
                takes_value, why = _NEEDLESS[flag]
                if takes_value and not equals and next(rest, "--").startswith("--"):
                    raise typer.BadParameter(f"{flag} needs a value.")
                log.info("%s has no effect: %s.", flag, why)
            elif not (kept[-1:] == ["--load-format=dummy"] and flag in ("empty", "zero", "xavier")):
                kept.append(argument)
        return super().parse_args(ctx, kept)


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
