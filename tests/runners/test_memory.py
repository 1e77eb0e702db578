"""A cache is address space, and costs its process nothing until it is used."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from finback import LLM, FinbackError
from finback.runners.memory import reserve

POLICY = Path("/proc/sys/vm/overcommit_memory")
overcommits = pytest.mark.skipif(
    not POLICY.exists() or POLICY.read_text("ascii") == "2\n",
    reason="needs a Linux that overcommits",
)


def charged():
    """Returns the bytes of mappings that Linux would have to commit again for a fork."""
    listing = Path("/proc/self/smaps").read_text("latin-1")
    mappings = re.findall(r"^Size: +(\d+) kB.*?^VmFlags:(.*?)$", listing, re.M | re.S)
    return sum(int(size) << 10 for size, flags in mappings if "ac" in flags.split())


def test_memory_that_cannot_be_reserved_names_the_options():
    with pytest.raises(FinbackError, match="--kv-cache-memory"):
        reserve((1 << 60,), np.uint8)


@overcommits
def test_a_process_can_fork_beside_caches_that_together_exceed_its_memory():
    half = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2
    caches = [reserve((half,), np.uint8) for _ in range(5)]
    caches[2][-1] = 7
    if not (child := os.fork()):
        os._exit(caches[2][-1])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@overcommits
def test_no_runners_cache_is_charged_to_the_process(tiny_model, runner):
    folder, size = tiny_model("qwen2"), 2 << 30
    LLM(folder, runner=runner, threads=1).close()  # which imports all that it needs
    before = charged()
    with LLM(folder, runner=runner, threads=1, kv_cache_memory=size):
        assert charged() - before < size / 2


AS_ON_WINDOWS = """
import ctypes, mmap, sys, types
from finback import LLM, SamplingParams
from finback.runners import memory
from finback.runners.native import runner

def protect(address, size, how):
    start = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(start), ctypes.c_size_t(address + size - start)
    assert ctypes.CDLL(None).mprotect(*span, how) == 0

def reserve(size):
    room = mmap.mmap(-1, size)
    protect(ctypes.addressof(ctypes.c_char.from_buffer(room)), size, 0)
    return room

memory.sys = runner.sys = types.SimpleNamespace(platform="win32")
memory.windows = types.SimpleNamespace(reserve=reserve, commit=lambda *span: protect(*span, 3))
for model in sys.argv[1:]:
    params = SamplingParams(max_tokens=70, ignore_eos=True, num_beams=2)
    LLM(model).generate([[1, 2, 3] * 200], params)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for Windows by mprotect")
def test_no_page_is_touched_before_it_is_committed(tiny_model, home):
    """Covers calibration too, and a model with a sliding window."""
    models = [tiny_model(name) for name in ("qwen2", "qwen2-sliding")]
    subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, *models], check=True)
