"""What `finback run` loads before its first token, since imports are most of that wait."""

import pickle
import subprocess
import sys

from finback import LLM

_RUN = """
import sys
from finback.cli.main import execute
assert execute(sys.argv[1:]) == 0
print(*sys.modules)
"""
_LIBRARIES = ["aiohttp", "fastapi", "httpx", "huggingface_hub.hf_api", "llguidance", "markdown_it"]
_LIBRARIES += ["ml_dtypes", "onnx", "onnx_ir", "onnxruntime", "prompt_toolkit", "pygments", "ray"]
_LIBRARIES += ["rich.progress", "torch", "transformers", "triton", "uvicorn"]
_PARTS = [
    "cluster",
    "export",
    "genai",
    "loading.calibration.gptq",
    "runners.onnxruntime",
    "runners.torch",
]


def test_a_packed_model_answers_without_the_imports_of_other_jobs(smollm):
    command = [sys.executable, "-c", _RUN, "run", "smollm2-135m", "Hi", "--max-tokens", "1"]
    subprocess.run(command, capture_output=True, check=True)  # makes the packed copy
    loaded = subprocess.check_output(command, encoding="utf-8").split()
    assert "finback.runners.native.runner" in loaded
    unwanted = [*_LIBRARIES, *(f"finback.{part}" for part in _PARTS)]
    assert [name for name in unwanted if name in loaded] == []


def test_a_plan_is_plain_data(tiny_model):
    plan = LLM(tiny_model("qwen2"), draft_model=tiny_model("qwen2"), lazy=True).plan
    copied = pickle.loads(pickle.dumps(plan))
    assert (copied.model, copied.size, copied.draft.size) == (
        plan.model,
        plan.size,
        plan.draft.size,
    )
