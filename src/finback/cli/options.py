"""The flags that commands share, most of them generated from the classes in finback.options."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from finback.cli.spellings import SPELLINGS
from finback.errors import InputError
from finback.options import LoadOptions, ModelOptions, SamplingParams
from finback.options.base import Options

if TYPE_CHECKING:
    from finback.api import LLM

DEFAULT_MODEL = "r1-1.5b"

_MODEL_HELP = "A short name such as r1-1.5b, a preset, a Hub id, an Ollama name or a path."
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)
]
ModelFlag = Annotated[str | None, typer.Option("--model", "-m", help="MODEL, as a flag.")]
SystemFlag = Annotated[str | None, typer.Option("--system", help="A system prompt.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command one flag for each field of each of its Options parameters."""
    signature = inspect.signature(command)
    groups = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Options)
    }

    @functools.wraps(command)
    def run(_context: typer.Context, **arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            typed = {key: value for key, value in values.items() if _is_typed(_context, key)}
            for key, (_, read) in _spellings(group).items():
                if key in typed:
                    typed[key] = read(typed[key])
            arguments[name] = group(**typed)
        command(**arguments)

    parameters = [p for p in signature.parameters.values() if p.name not in groups]
    parameters += [flag for group in groups.values() for flag in _flags(group)]
    parameters.append(
        inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    )
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _spellings(group: type[Options]) -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    """Returns the CLI type and parser of each field that is written differently than in Python."""
    hints = get_type_hints(group)
    sizes = (field.name for field in dataclasses.fields(group) if field.metadata["size"])
    # The server takes a list of keys or names, where the load tester's option of the same name
    # takes one.
    own = {
        name: (kind, read)
        for name, (kind, read) in SPELLINGS.items()
        if name in hints and not (hints[name] == str | None and kind == list[str] | None)
    }
    return own | dict.fromkeys(sizes, (str | None, str))


def _flags(group: type[Options]) -> Iterator[inspect.Parameter]:
    types = get_type_hints(group) | {name: kind for name, (kind, _) in _spellings(group).items()}
    for field in dataclasses.fields(group):
        long = field.name.replace("_", "-")
        negatable = types[field.name] in (bool, bool | None) and field.default is not False
        names = [f"--{long}/--no-{long}" if negatable else f"--{long}"]
        names += filter(None, [field.metadata["short"]])
        heading = _heading(group, field.name)
        flag = typer.Option(*names, help=field.metadata["help"], rich_help_panel=heading)
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[types[field.name], flag],
        )


def _heading(group: type[Options], name: str) -> str | None:
    if group is SamplingParams:
        return "The reply"
    if issubclass(group, ModelOptions):
        return "The model" if hasattr(ModelOptions, name) else "How it runs"
    return None


def one_model(argument: str | None, flag: str | None, default: str | None = None) -> str:
    if argument is not None and flag is not None:
        raise InputError(f"Two models were given, {argument} and {flag}. Keep one.")
    for model in (argument, flag, default):
        if model is not None:
            return model
    raise InputError(
        "No model was given. Name one, such as r1-1.5b; `finback models list` has more."
    )


def open_lazily(model: str, load: LoadOptions) -> "LLM":
    from finback.api import LLM

    return LLM(model, lazy=True, **load.chosen())


def messages(system: str | None, prompt: str | list[Any]) -> list[Any]:
    """Returns the messages for a question or a list of turns, after the system prompt."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system}, *turns] if system else turns


def check_request(llm: "LLM", params: SamplingParams) -> None:
    """Refuses a bad schema, or a model that cannot chat, before the model is loaded."""
    params = llm.with_defaults(params)
    llm.requests.generation(llm.chat_prompt("Hi", params), params)


def open_for_chat(model: str, load: LoadOptions, params: SamplingParams) -> "LLM":
    llm = open_lazily(model, load)
    check_request(llm, params)
    llm.load()
    return llm
