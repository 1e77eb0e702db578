"""Prompts that stay computed on disk."""

import os
import stat
import time

import pytest
from support import tiny

from finback import LLM, InputError, SamplingParams

PROMPT = tiny.tokens(400)


@pytest.fixture
def run(folder, tmp_path):
    """In an engine of its own. Gives how many tokens were cached, and the reply."""

    def once(*prompts, model=folder, salt=None, **options):
        options = {"prompt_cache": tmp_path / "cache", "max_num_batched_tokens": 100} | options
        each = SamplingParams(seed=1, max_tokens=20, logprobs=2, cache_salt=salt)
        with LLM(model, **options) as llm:
            replies = llm.generate(prompts or [PROMPT], each)
        return [reply.usage.cached_tokens for reply in replies], [
            reply.logprobs for reply in replies
        ]

    return once


def pages(tmp_path):
    """In the order of their prompt."""
    return sorted(tmp_path.glob("cache/*/*"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("name", ["qwen2", "deepseek", "gpt-oss", "phi3"])
def test_a_restart_computes_only_the_last_page_and_says_the_same(run, tiny_model, deepseek, name):
    model = deepseek() if name == "deepseek" else tiny_model(name)
    prompts = PROMPT, PROMPT[:320], PROMPT[:300] + tiny.tokens(50, 1)
    _, wanted = run(*prompts, model=model, prompt_cache=None)
    assert run(model=model) == ([0], wanted[:1])
    cached, replies = run(*prompts, model=model, threads=3)
    assert replies == wanted and cached[0] == 384 and min(cached) >= 288


def test_it_goes_back_to_a_whole_window(run, tiny_model, tmp_path):
    model = tiny_model("phi3")  # whose window spans two pages
    _, wanted = run(model=model)
    windows = [path for path in pages(tmp_path) if path.name.endswith("w")]
    for number in (0, 3, 8, 10):
        windows[number].unlink()
    assert run(model=model) == ([8 * 32], wanted) and run(model=model) == ([384], wanted)


def test_it_is_off_unless_asked_for_and_private(run, tmp_path, home):
    run(prompt_cache=None)
    assert [path.name for path in home.iterdir()] == ["packed"]
    run()
    assert {stat.S_IMODE(path.stat().st_mode) for path in pages(tmp_path)} == {0o600}
    assert stat.S_IMODE(pages(tmp_path)[0].parent.stat().st_mode) == 0o700


def test_another_salt_precision_or_model_finds_nothing(run, folder):
    run()
    assert run(salt="key")[0] == run(precision="int8")[0] == run(kv_cache_dtype="fp8")[0] == [0]
    tiny.edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert run()[0] == [0]
    tiny.edit_weights(folder, lambda tensors: tensors["model.norm.weight"].fill(2))
    assert run()[0] == [0] and run()[0] == [384]


@pytest.mark.parametrize("damage", ["cut", "changed", "swapped", "empty"])
def test_a_damaged_page_is_computed_and_written_again(run, tmp_path, damage):
    _, wanted = run()
    other, victim = pages(tmp_path)[4:6]
    data = victim.read_bytes()
    victim.write_bytes(
        {
            "cut": data[:-9],
            "changed": bytes([data[0] ^ 1]) + data[1:],
            "swapped": other.read_bytes(),
            "empty": b"",
        }[damage]
    )
    assert run() == ([5 * 32], wanted) and run() == ([384], wanted)


def test_it_keeps_to_its_size_by_dropping_the_ends_of_old_prompts(run, tmp_path):
    run()
    size, old = pages(tmp_path)[0].stat().st_size, time.time() - 99
    for number, path in enumerate(pages(tmp_path)):
        os.utime(path, (old, old - number))
    run(tiny.tokens(400, 1), prompt_cache_size=20 * size)
    assert len(pages(tmp_path)) <= 20
    [earlier, later], _ = run(PROMPT, tiny.tokens(400, 1))
    assert later == 384 and 0 < earlier <= 8 * 32
    run(tiny.tokens(900, 2), prompt_cache_size=10 * size)
    assert len(pages(tmp_path)) <= 10 and run(tiny.tokens(900, 2))[0][0] >= 8 * 32


def test_what_it_does_not_work_with_is_refused(run, tmp_path):
    (tmp_path / "file").touch()
    for cause, options in {
        "the torch runner": {"runner": "torch"},
        "-dp": {"data_parallel_size": 2},
        "cannot be made": {"prompt_cache": tmp_path / "file"},
    }.items():
        with pytest.raises(InputError, match=cause):
            run(**options)
