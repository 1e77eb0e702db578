import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open
from support import tiny

from finback import LLM, FinbackError, InputError
from finback.formats.cache import CacheFile, list_files
from finback.formats.tensor_file import StoredTensor

TOKENS = tiny.tokens(10)


@pytest.fixture
def packings(home, monkeypatch):
    """Returns a list that records each packed copy that is written."""
    written, write = [], CacheFile._write

    def noting(file, *rest):
        written.extend([file.path] * (file.variant != "imatrix"))
        write(file, *rest)

    monkeypatch.setattr(CacheFile, "_write", noting)
    return written


def test_the_copy_is_made_once_and_is_a_versioned_safetensors_file(folder, packings):
    first, second = (LLM(folder).logits(TOKENS) for _ in range(2))
    assert len(packings) == 1 and np.array_equal(first, second)
    with safe_open(packings[0], "numpy") as file:
        assert file.metadata()["version"] == "1"


def test_a_copy_that_was_only_touched_is_kept(folder, packings):
    LLM(folder)
    packings[0].touch()
    LLM(folder)
    assert len(packings) == 1


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: os.truncate(path, 10000),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(
            path.read_bytes().replace(b'"version": "1"', b'"version": "0"')
        ),
    ],
)
def test_a_damaged_copy_is_made_again(folder, packings, damage):
    with LLM(folder) as llm:
        wanted = llm.logits(TOKENS)
    damage(packings[0])
    assert np.array_equal(LLM(folder).logits(TOKENS), wanted)
    assert len(packings) == 2


def test_new_weights_replace_the_copy(folder, home):
    before = LLM(folder).logits(TOKENS)
    tiny.edit_weights(folder, lambda tensors: tensors["model.norm.weight"].__imul__(2))
    np.testing.assert_allclose(LLM(folder).logits(TOKENS), 2 * before, rtol=1e-5)
    assert [file.variant for file in list_files()] == ["imatrix", "int4-imatrix"]


def test_openers_that_race_pack_once(folder, packings):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: LLM(folder).logits(TOKENS), range(4)))
    assert len(packings) == 1 and all(np.array_equal(r, results[0]) for r in results)


def test_conversion_reads_slabs_and_never_a_whole_tensor(folder, home, llm, monkeypatch):
    sizes, rows = [], StoredTensor.rows
    monkeypatch.setattr("finback.formats.base._SLAB_VALUES", 4000)
    monkeypatch.setattr(
        StoredTensor, "rows", lambda t, a, b: (sizes.append(b - a), rows(t, a, b))[1]
    )
    assert np.array_equal(LLM(folder).logits(TOKENS), llm.logits(TOKENS))
    assert sizes.count(32) > 50 and max(sizes) <= 96  # a whole norm


def test_a_kill_leaves_no_model_and_the_next_start_works(folder, home, llm):
    script = (
        "import os, sys, finback; os.fsync = lambda _: os.kill(os.getpid(), 9); "
        "finback.LLM(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert not list_files()
    assert np.array_equal(LLM(folder).logits(TOKENS), llm.logits(TOKENS))
    assert not list(home.rglob("*.partial"))


def test_a_disk_that_is_too_small_is_noticed_beforehand(folder, home, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FinbackError, match=r"1 kB free.*FINBACK_HOME"):
        LLM(folder)


def test_a_disk_that_fills_leaves_nothing(folder, home, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(FinbackError, match=r"No space left.*FINBACK_HOME"):
        LLM(folder)
    assert not list(home.rglob("*safetensors*"))


def test_weights_too_large_for_fp16_are_refused(folder):
    tiny.edit_weights(folder, lambda tensors: tensors["lm_head.weight"].put(5, 1e6))
    with pytest.raises(InputError, match="too large for fp16"):
        LLM(folder, precision="fp16")
