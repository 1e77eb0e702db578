"""The kernels compile for cards that are not here, at the models' true shapes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from finback.runners import torch as package

TESTS = Path(__file__).parents[2]
# What a block may have: on the smallest of the sm_80 family (an RTX 4090, say), and on AMD's.
SHARED_MEMORY = {"sm_80": 101_376, "sm_90": 232_448, "gfx942": 65_536, "gfx950": 163_840}
ONE_OF_EACH = [("r1-1.5b", "int4", [(1, 1), (3, 1)]), ("r1-1.5b", "bf16", [(3, 14)])]
SHAPES = [(1, 1), (2, 1), (32, 1), (64, 1), (256, 1), (1, 2), (2, 1024)]
ALL = [
    ("r1-7b", "int4", SHAPES),
    ("r1-7b", "bf16", SHAPES),
    ("r1-70b", "int8", SHAPES),
    ("r1-0528-8b", "fp16", SHAPES),
    ("smollm2-135m", "int4-16", SHAPES),
    ("r1-1.5b", "int8-256", SHAPES),
    ("r1-1.5b", "fp32", SHAPES),
]
DEEPSEEK = [
    ("r1-0528:fp8", "bf16", [(1, 1), (4, 1)], "fp8"),
    ("r1-0528:override", "bf16", [(1, 1), (2, 1024)]),
    ("r1-1.5b", "bf16", [(1, 1), (3, 1)], "fp8"),
]
DEEPSEEKS_OWN = ("latent", "mixture", "routing")
ALIKE_IN_BOTH = ("rows", "sampling")


def kernels(*modules):
    """Those that these modules launch, or all."""
    sources = (Path(package.__file__).parent / "kernels").glob("*.py")
    sources = [source for source in sources if source.stem in modules or not modules]
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    return set(re.findall(r"^ +(_\w+)\[.*\]\(", text, re.MULTILINE))


def compiled_for(target, jobs, left_out=()):
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_kernels", target, json.dumps(jobs)]
    done = subprocess.run(
        [*command, *left_out], cwd=TESTS, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = json.loads(done.stdout)
    for kernel in compiled:
        assert kernel["bytes"] and kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert not kernel["atomic"] and not kernel["rough"], kernel
    return {kernel["name"] for kernel in compiled}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize(
    "jobs", [ONE_OF_EACH, pytest.param(ALL, marks=pytest.mark.slow)], ids=["one of each", "all"]
)
def test_every_kernel_of_a_dense_model_compiles_and_fits(target, jobs):
    assert compiled_for(target, jobs) == kernels() - kernels(*DEEPSEEKS_OWN)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx950"])
def test_every_kernel_of_deepseek_compiles_and_fits(target):
    done = set() if target == "gfx950" else kernels(*ALIKE_IN_BOTH) - {"_rope_and_cache"}
    assert compiled_for(target, DEEPSEEK, done) == kernels() - done
