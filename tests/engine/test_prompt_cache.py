"""The prompt cache on disk."""

import errno
import os
import shutil
import stat
import time
from pathlib import Path

import pytest
from support import tiny

from finback import LLM, InputError, SamplingParams

PROMPT = tiny.tokens(400)


@pytest.fixture
def run(folder, tmp_path):
    """Generates in a new engine. Returns each prompt's cached tokens and its reply's logprobs."""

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
    """Returns the cache's files, in the order of their pages in the prompt."""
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
    windows = [path for path in pages(tmp_path) if path.name.endswith("-1")]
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


@pytest.mark.parametrize("name", ["qwen2", "gpt-oss", "phi3"])
@pytest.mark.parametrize("victims", [slice(None), slice(2, None, 3)], ids=["all", "some"])
def test_one_restart_repairs_every_damaged_page(run, tiny_model, tmp_path, name, victims):
    _, wanted = run(model=tiny_model(name))
    for path in pages(tmp_path)[victims]:
        path.write_bytes(bytes(path.stat().st_size))
    [cached], replies = run(model=tiny_model(name))
    assert cached < 384 and replies == wanted
    assert run(model=tiny_model(name)) == ([384], wanted)


def test_a_write_that_fails_leaves_no_partial_file(run, tmp_path, monkeypatch, caplog):
    def fill_the_disk(path, data, write=Path.write_bytes):
        write(path, data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, wanted = run(prompt_cache=None)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert run() == ([0], wanted) and pages(tmp_path) == []
    assert caplog.text.count("No space left") == 1


def test_the_partial_files_of_a_killed_process_are_removed(run, tmp_path):
    _, wanted = run()
    whole = set(pages(tmp_path))
    for path in list(whole)[:3]:
        path.with_name(f"{path.name}.12345").write_bytes(b"cut short")
    assert run() == ([384], wanted) and set(pages(tmp_path)) == whole


@pytest.mark.parametrize("deleted", ["cache", "cache/finback-prompts"])
def test_a_folder_that_is_deleted_while_it_runs_is_made_again(run, folder, tmp_path, deleted):
    with LLM(folder, prompt_cache=tmp_path / "cache") as llm:
        shutil.rmtree(tmp_path / deleted)
        llm.generate([PROMPT], SamplingParams(max_tokens=1))
    assert stat.S_IMODE(pages(tmp_path)[0].parent.stat().st_mode) == 0o700
    assert run()[0] == [384]


def test_nothing_is_written_through_a_link_that_replaces_the_folder(folder, tmp_path, caplog):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with LLM(folder, prompt_cache=tmp_path / "cache") as llm:
        (own := tmp_path / "cache" / "finback-prompts").rmdir()
        own.symlink_to(elsewhere)
        llm.generate([PROMPT], SamplingParams(max_tokens=1))
    assert list(elsewhere.iterdir()) == [] and "is a link" in caplog.text


@pytest.mark.parametrize("name", ["gpt-oss", "phi3"])
def test_a_page_that_memory_had_in_part_is_not_taken_for_whole(run, tiny_model, tmp_path, name):
    """The second prompt finds 70 tokens in memory and the rest on disk. The third then branches
    off just after the page that was matched in part."""
    model, each = tiny_model(name), SamplingParams(seed=1, max_tokens=20, logprobs=2)
    prompts = [*PROMPT[:70], 9], PROMPT, [*PROMPT[:97], 9]
    _, wanted = run(*prompts, model=model)
    with LLM(model, prompt_cache=tmp_path / "cache", max_num_batched_tokens=100) as llm:
        replies = [llm.generate([prompt], each)[0] for prompt in prompts]
    assert [reply.logprobs for reply in replies] == wanted
    assert replies[1].usage.cached_tokens == 384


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
