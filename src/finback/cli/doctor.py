"""The `finback doctor` command."""

import json
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from typing import Annotated, Any

import typer

from finback.cli import options
from finback.files import storage

_PACKAGES = ("finback", "numpy", "tokenizers", "huggingface_hub", "torch", "triton")


def command(
    as_json: options.JsonFlag = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time the ways to read memory again, and keep the best.")
    ] = False,
) -> None:
    """Show what Finback finds on this machine."""
    from finback.cli.tables import print_table

    facts = _facts(tune)
    if as_json:
        print(json.dumps(facts))
    else:
        print_table(("", ""), [(k.replace("_", " "), _spelled(k, v)) for k, v in facts.items()])


def _facts(tune: bool) -> dict[str, Any]:
    from importlib import metadata

    from huggingface_hub import constants

    from finback import _core, machine
    from finback.runners.onnxruntime.providers import installed

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": machine.cpu_name(),
        "instruction_set": machine.instruction_set(),
        "instruction_sets": _core.instruction_sets(),
        "threads": machine.default_threads(),
        "logical_cpus": os.cpu_count(),
        "available_memory": machine.available_memory(),
        **_access_patterns(machine.default_threads(), tune),
        "gpus": _gpus(),
        "torch_gpu": machine.gpu(),
        "onnxruntime_providers": installed(),
        "home": str(storage.home()),
        "hub_cache": constants.HF_HUB_CACHE,
        "versions": versions,
    }


def _access_patterns(threads: int, tune: bool) -> dict[str, Any]:
    from finback.runners.native import tuning

    saved = None if tune else tuning.saved_patterns(threads)
    patterns, steady = (saved, True) if saved else tuning.tune(threads)
    facts = {f"access_for_{kind}": str(pattern) for kind, pattern in patterns._asdict().items()}
    return facts | {"access_timing": "steady" if steady else "noisy, so it will be measured again"}


def _gpus() -> list[str]:
    queries = [("nvidia-smi", "--list-gpus"), ("rocm_agent_enumerator",)]
    found = []
    for query in queries:
        if shutil.which(query[0]):
            with suppress(OSError, subprocess.SubprocessError):
                found += subprocess.check_output(query, text=True, timeout=10).splitlines()
    return [name.split(" (UUID")[0] for name in found if name != "gfx000"]


def _spelled(key: str, value: Any) -> str:
    if value is None:
        return "none"
    if key.endswith("memory"):
        return storage.format_size(value)
    if isinstance(value, dict):
        value = [f"{name} {version}" for name, version in value.items()]
    return ", ".join(value) or "none" if isinstance(value, list) else str(value)
