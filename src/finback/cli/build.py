"""finback build"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from finback.cli import options
from finback.cli.help import Sectioned
from finback.cli.spellings import spread
from finback.errors import InputError
from finback.params import BuildOptions, ModelOptions
from finback.storage import format_size

_EXTRA = "--extra-options"


def _flag(text: str) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[text.lower()]


def _always(value: bool) -> Callable[[str], dict[str, Any]]:
    """An option that may only ask for what Finback does anyway."""

    def read(text: str) -> dict[str, Any]:
        if _flag(text) != value:
            raise ValueError(text)
        return {}

    return read


def _token(text: str) -> dict[str, Any]:
    if text.lower() in ("false", "0"):
        os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    elif text.lower() not in ("true", "1"):
        os.environ["HF_TOKEN"] = text
    return {}


# The stock builder's --extra_options, as ours. Each may also have the older prefix int4_.
_EXTRA_OPTIONS: dict[str, Callable[[str], dict[str, Any]]] = {
    "accuracy_level": lambda text: {"accuracy_level": int(text)},
    "algo_config": lambda text: {"quantizer": {"default": "rtn", "rtn": "rtn"}[text]},
    "block_size": lambda text: {"quant_block_size": int(text)},
    "enable_cuda_graph": lambda text: {"enable_cuda_graph": _flag(text)},
    "filename": lambda text: {"filename": text},
    "hf_remote": _always(False),
    "hf_token": _token,
    "include_hidden_states": lambda text: {"include_hidden_states": _flag(text)},
    "is_symmetric": lambda text: {"quant_asymmetric": not _flag(text)},
    "nodes_to_exclude": lambda text: {"nodes_to_exclude": text.split(",")},
    "num_hidden_layers": lambda text: {"num_hidden_layers": int(text)},
    "op_types_to_quantize": lambda text: {
        "quantize_embedding": {"MatMul": False, "MatMul/Gather": True, "Gather/MatMul": True}[text]
    },
    "prune_lm_head": lambda text: {"prune_lm_head": _flag(text)},
    "shared_embeddings": _always(True),
    "use_qdq": _always(False),
}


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
    chosen = vars(replace(what, device=provider or what.device)) | vars(how)  # type: ignore[arg-type]
    for entry in extra_options or ():
        chosen |= _translated(entry)
    name = options.one_model(model, input_folder or model_flag)

    from huggingface_hub import constants

    from finback.cli.display import note
    from finback.llm.building import build

    if cache_dir:
        constants.HF_HUB_CACHE = str(cache_dir.expanduser().resolve())
    folder = build(name, output, **chosen)
    note(f"Wrote {folder} ({format_size(sum(file.stat().st_size for file in folder.iterdir()))}).")


def _translated(entry: str) -> dict[str, Any]:
    key, _, value = entry.partition("=")
    if (read := _EXTRA_OPTIONS.get(key.strip().removeprefix("int4_"))) is None:
        raise InputError(
            f"The extra option {key} is not supported. These are: {', '.join(_EXTRA_OPTIONS)}."
        )
    try:
        return read(value.strip())
    except (KeyError, ValueError):
        raise InputError(
            f"The extra option {key} does not support the value {value!r}. "
            "`finback build --help` shows Finback's own options."
        ) from None
