"""Flags that commands share. Most are made from the dataclasses in finback.params."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from finback.errors import InputError
from finback.params import FLAG, LoadOptions, Options, SamplingParams

if TYPE_CHECKING:
    from finback.llm import LLM

DEFAULT_MODEL = "r1-1.5b"

_MODEL_HELP = "A short name such as r1-1.5b, a Hub id, a folder or an .onnx file."
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)
]
ModelFlag = Annotated[str | None, typer.Option("--model", "-m", help="MODEL, as a flag.")]
SystemFlag = Annotated[str | None, typer.Option("--system", help="A system prompt.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _biases(text: str) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise InputError(f'--logit-bias takes JSON such as {{"1234": -100}}, not {text}.') from None


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag} takes JSON: {error}.") from None


def _json_file(name: str) -> Any:
    """Or JSON itself."""
    if name.lstrip().startswith(("{", "[")):
        return _json("The flag", name)
    try:
        return json.loads(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Mend it.") from None


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size. Write it as 4000000, 500MB or 4GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _names(given: list[str]) -> list[str]:
    """From a flag that is repeated, or holds commas, or a JSON list as vLLM's do."""
    names: list[Any] = []
    for text in given:
        try:
            names += json.loads(text) if text.startswith('["') else text.split(",")
        except ValueError:
            raise InputError(f"{text} is not a list. Write it as a,b or in JSON.") from None
    return [name for name in (str(name).strip() for name in names) if name]


# Fields that the shell spells differently from Python: their type there, and how to read it.
_SPELLINGS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "stop": (list[str] | None, list),
    "stop_token_ids": (list[int] | None, list),
    "nodes_to_exclude": (list[str] | None, list),
    "api_key": (list[str] | None, list),
    "served_model_name": (list[str] | None, _names),
    "allowed_hosts": (list[str] | None, _names),
    "allowed_origins": (list[str] | None, _names),
    "genai_overlay": (str | None, functools.partial(_json, "--genai-overlay")),
    "speculative_config": (str | None, functools.partial(_json, "--speculative-config")),
    "choice": (list[str] | None, list),
    "json_schema": (str | None, _json_file),
    "tools": (str | None, _json_file),
    "tool_choice": (str | None, str),
    "logit_bias": (str | None, _biases),
    "kv_cache_memory": (str | None, _size),
}


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command one flag for each field of each of its Options parameters."""
    signature = inspect.signature(command)
    groups = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Options)
    }

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            for key, (_, read) in _SPELLINGS.items():
                if values.get(key) is not None:
                    values[key] = read(values[key])
            arguments[name] = group(**values)
        command(**arguments)

    parameters = [p for p in signature.parameters.values() if p.name not in groups]
    parameters += [flag for group in groups.values() for flag in _flags(group)]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flags(group: type[Options]) -> Iterator[inspect.Parameter]:
    types = get_type_hints(group) | {name: kind for name, (kind, _) in _SPELLINGS.items()}
    for field in dataclasses.fields(group):
        long = field.name.replace("_", "-")
        negatable = field.metadata["rule"] is FLAG and field.default is not False
        names = [f"--{long}/--no-{long}" if negatable else f"--{long}"]
        names += filter(None, [field.metadata["short"]])
        flag = typer.Option(*names, help=field.metadata["help"])
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[types[field.name], flag],
        )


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
    from finback.llm import LLM

    return LLM(model, lazy=True, **vars(load))


def given(chosen: Options) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    usual = type(chosen)()
    return {name: value for name, value in vars(chosen).items() if value != getattr(usual, name)}


def messages(system: str | None, prompt: str | list[Any]) -> list[Any]:
    """--system, and then a question or its turns."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system}, *turns] if system else turns


def check_request(llm: "LLM", params: SamplingParams) -> None:
    """A model that cannot chat, or a bad schema, is refused once, before the model is loaded."""
    llm.requests.generation(llm.prompter.for_request("Hi", params), params)
