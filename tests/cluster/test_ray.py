import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from finback import LLM, SamplingParams

APART = ["unshare", "--map-root-user", "--net"]


def may_have_networks():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    link = ["ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run([*APART, *link], capture_output=True).returncode == 0


@pytest.mark.slow
def test_one_model_across_two_nodes(tiny_model):
    folder, apart = tiny_model("qwen3-wide"), may_have_networks()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as scratch:  # short, since Ray's sockets go in it
        script = [sys.executable, "-m", "support.two_nodes", folder, scratch, str(apart)]
        output = subprocess.check_output([*APART * apart, *script], env=environment, timeout=400)
    with LLM(folder, precision="fp32") as llm:
        [alone] = llm.generate(["Hello"], SamplingParams(temperature=0, max_tokens=8))
    seen = json.loads(output.splitlines()[-1])
    print(seen)
    assert seen == {"text": alone.text, "nodes": 2, "networks": 1 + apart}
