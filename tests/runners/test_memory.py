"""A cache is address space, and costs its process nothing until it is used."""

import os
import re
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
    """The bytes of the mappings that Linux must find again for a fork."""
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
