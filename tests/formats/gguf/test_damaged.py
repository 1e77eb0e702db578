"""A bad file gets one clear message, whatever it claims to hold."""

import random
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import gguf_files
from support.shell import finback

from finback import LLM, FinbackError, InputError
from finback.formats.gguf.container import read_header


def header_of(data):
    return read_header("x", lambda start, count: (data[start : start + count], len(data)))


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


@given(st.dictionaries(st.text(), st.text() | st.integers(0, 2**64 - 1) | st.lists(st.text())))
def test_keys_are_read_as_they_were_written(keys):
    def value(given):
        if isinstance(given, list):
            return struct.pack("<IIQ", 9, 8, len(given)) + b"".join(map(text, given))
        return (
            struct.pack("<I", 8) + text(given)
            if isinstance(given, str)
            else struct.pack("<IQ", 10, given)
        )

    data = struct.pack("<4sIQQ", b"GGUF", 3, 0, len(keys)) + b"".join(
        text(k) + value(v) for k, v in keys.items()
    )
    found = header_of(data).keys
    assert {k: v.decode() if isinstance(keys[k], list) else v for k, v in found.items()} == keys


def test_it_is_refused_wherever_it_is_cut(file):
    data = file.read_bytes()
    end = max(tensor.stop for tensor in header_of(data).tensors)
    for length in [*range(200), *random.Random(0).sample(range(end), 150), end - 1]:
        with pytest.raises(InputError, match=r"truncated|not a GGUF"):
            header_of(data[:length])


@pytest.mark.parametrize("name", ["qwen2", "deepseek"])
@pytest.mark.parametrize("rounds", [120, pytest.param(1500, marks=pytest.mark.slow)])
def test_fuzzing_the_header_gives_a_message_or_a_model_in_little_memory(
    source, tmp_path, name, rounds
):
    file = gguf_files.write(source(name), tmp_path / "m.gguf")
    data, noise, refused = file.read_bytes(), random.Random(rounds), 0
    header = header_of(data)
    # Not the thousands of tokens, which would take nearly all of the blows.
    tokens, template = data.index(b"tokenizer.ggml.tokens") + 60, data.index(b"tokenizer.ggml.bos")
    places = [*range(tokens), *range(template, min(tensor.start for tensor in header.tensors))]
    odd = [b"\0", b"\1", b"\x7f", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\0\0\0\x40"]
    LLM(file, method="none").close()
    tracemalloc.start()
    try:
        for _ in range(rounds):
            place, blow = noise.choice(places), noise.choice([*odd, noise.randbytes(1)])
            file.write_bytes(data[:place] + blow + data[place + len(blow) :])
            try:
                LLM(file, method="none", threads=1).close()
            except FinbackError as error:
                refused += 1
                assert len(str(error)) < 600
        assert tracemalloc.get_traced_memory()[1] < 100e6 and refused > rounds / 2
    finally:
        tracemalloc.stop()


def changed(**changes):
    return lambda keys, _: keys.update({key.replace("__", "."): v for key, v in changes.items()})


FAULTS = {
    "the architecture 'gemma9'": changed(general__architecture="gemma9"),
    "splits words by the rule 'new'": changed(tokenizer__ggml__pre="new"),
    "a tokenizer of the kind 'bert'": changed(tokenizer__ggml__model="bert"),
    "tokenizer.ggml.tokens is missing": lambda keys, _: keys.pop("tokenizer.ggml.tokens"),
    "has no tensor model.layers.2": changed(qwen2__block_count=3),
    "has the shape": changed(qwen2__feed_forward_length=64),
    "has no token_embd.weight": lambda _, tensors: tensors.pop("token_embd.weight"),
    "not finite": lambda _, tensors: tensors["blk.0.attn_norm.weight"].fill(float("nan")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_run_is_named(source, tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        LLM(gguf_files.write(source("qwen2"), tmp_path / "m.gguf", edit=FAULTS[cause]))


def test_an_unknown_type_and_a_pointer(file):
    data = file.read_bytes()
    at = data.index(b"token_embd.weight") + 17 + 4 + 16
    file.write_bytes(data[:at] + struct.pack("<I", 140) + data[at + 4 :])
    assert "the tensor type 140" in finback("run", file, "Hi", status=2).stderr
    file.write_text("version https://git-lfs.github.com/spec/v1\n", encoding="utf-8")
    with pytest.raises(InputError, match="git lfs pull"):
        LLM(file)


def test_shards_that_are_missing_swapped_or_another_model_s(source, tmp_path):
    first = gguf_files.write(source("qwen2"), tmp_path / "a.gguf", shard_tensors=10)
    gguf_files.write(source("qwen3"), tmp_path / "b.gguf", shard_tensors=10)
    _, second, third = sorted(tmp_path.glob("a-*"))
    for wrong in (third, *tmp_path.glob("b-00002*")):
        second.write_bytes(wrong.read_bytes())
        with pytest.raises(InputError, match="does not belong"):
            LLM(first)
    second.unlink()
    with pytest.raises(InputError, match=f"lacks {second.name}"):
        LLM(first)
    with pytest.raises(InputError, match="keep their names"):
        LLM(first.rename(tmp_path / "renamed.gguf"))
