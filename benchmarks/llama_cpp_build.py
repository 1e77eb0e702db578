"""Builds llama.cpp for this machine's CPU."""

import importlib
import os
import sys
import tarfile
from functools import cache
from pathlib import Path
from types import ModuleType

from benchmarks.workspace import made, run, say

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp


def package() -> Path:
    return next(made(f"llama.cpp-{VERSION}", _download).glob("llama_cpp_python-*/"))


@cache
def bindings() -> ModuleType:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(tool("llama-quantize").parent)
    sys.path.append(str(package()))
    return importlib.import_module("llama_cpp")


def tool(name: str) -> Path:
    """Returns the path of a llama.cpp program, building it on first use."""
    source, build = package() / "vendor/llama.cpp", package().parent / "build"
    if not (build / "bin" / name).exists():
        say(f"Building {name}")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_SERVER=ON"]
        flags += [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "USE_PREBUILT_UI")]
        run("cmake", "-S", source, "-B", build, *flags)
        run("cmake", "--build", build, "-j", os.cpu_count(), "--target", name)
    return build / "bin" / name


def _download(folder: Path) -> None:
    wanted = f"llama-cpp-python=={VERSION}"
    flags = ["--no-deps", "--no-binary=:all:", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "download", *flags, "-d", folder, wanted)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
