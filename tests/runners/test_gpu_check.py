"""The GPU check, rehearsed on a CPU with only what a GPU machine's own Python has."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"
ABSENT = (
    "finback._core aiohttp fastapi latex2mathml llguidance mdit_py_plugins nh3 onnx onnx_ir "
    "onnxruntime onnxruntime_genai platformdirs prometheus_client prompt_toolkit uvicorn"
)


@pytest.fixture
def check(tmp_path):
    blocker = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    (tmp_path / "sitecustomize.py").write_text(blocker, encoding="utf-8")

    def check(*flags):
        command = [sys.executable, SCRIPT, "-o", tmp_path / "out.json", *map(str, flags)]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            return done.stdout + done.stderr
        return json.loads((tmp_path / "out.json").read_text(encoding="utf-8"))

    return check


def test_without_a_card_it_says_so(check):
    assert check().strip().endswith("has no PyTorch that finds a GPU.")


def test_the_benchmark(check, tiny_model):
    sizes = ["--prompt", 9, "--tokens", 4, "--streams", 3, "--rounds", 2]
    report = check("--cpu", "--only", "benchmark", "--models", tiny_model("qwen2"), *sizes)
    assert isinstance(report, dict) and not report["core"], report
    engines = [("transformers", "bf16"), ("finback", "int4"), ("finback", "bf16")]
    rows = {(row["streams"], row["engine"], row["precision"]): row for row in report["rows"]}
    assert list(rows) == [(streams, *engine) for streams in (1, 3) for engine in engines]
    peer, ours = (rows[1, engine, "bf16"] for engine in ("transformers", "finback"))
    rate = ours["tokens_per_second"]
    assert ours["over_transformers"] == pytest.approx(rate / peer["tokens_per_second"])
    weights = 2 * (2 * 96 * (96 + 32) + 3 * 96 * 150) + 523 * 96
    read = 2 * weights + (9 + 2) * 2 * 2 * 2 * 16 * 2
    assert ours["bandwidth_share"] == pytest.approx(rate * read / report["bandwidth"])


@pytest.mark.slow
def test_the_tests(check):
    report = check("--cpu", "--only", "tests")
    assert isinstance(report, dict), report
    assert report["tests"]["passed"] and " passed" in report["tests"]["summaries"][0]
