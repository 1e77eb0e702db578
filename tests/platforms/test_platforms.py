"""What can be known of other platforms and installs without running there."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MINGW = "x86_64-w64-mingw32-g++-posix"


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_a_message_names_the_real_package_since_finback_is_not_on_pypi():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [each for listed in project["optional-dependencies"].values() for each in listed]
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py")]
    named = set(re.findall(r"pip install ['\"]?([\w-]+)", "".join(sources)))
    assert {"torch", "ray", "matplotlib", "onnxruntime"} <= named
    assert named <= {re.match(r"[\w-]+", each)[0] for each in extras}


def test_the_workflow_passes_actionlint():
    run("actionlint", *ROOT.glob(".github/workflows/*.yml"))


@pytest.mark.slow
def test_the_core_compiles_for_windows():
    run(MINGW, "--version")
    folder = ROOT / "build" / "test-windows"
    options = ["CMAKE_SYSTEM_NAME=Windows", "CMAKE_SYSTEM_PROCESSOR=AMD64", "FINBACK_WERROR=ON"]
    options += [f"CMAKE_CXX_COMPILER={MINGW}", "FINBACK_PYTHON=OFF", "FINBACK_KERNEL_TESTS=ON"]
    run("cmake", "-S", ROOT, "-B", folder, *(f"-D{option}" for option in options))
    run("cmake", "--build", folder, "--parallel", 2)
    assert (folder / "test_kernels.exe").read_bytes()[:2] == b"MZ"
