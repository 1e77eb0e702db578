import json

import numpy as np
import pytest
from support import oracle, tiny
from support.shell import finback

from finback import LLM, InputError
from finback.formats.cache import list_files

TOKENS = tiny.tokens(20)


def shard(folder, dtype="float32"):
    import torch

    model = oracle.model(folder).to(getattr(torch, dtype))
    (folder / "model.safetensors").rename(folder.parent / "whole.safetensors")
    model.save_pretrained(folder, max_shard_size="100KB")
    return sorted(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_shards_of_each_float_type(folder, dtype):
    assert len(shard(folder, dtype)) > 2
    logits = LLM(folder, precision="fp32").logits(TOKENS)
    assert oracle.relative_error(logits, oracle.logits(folder, TOKENS)) < 1e-4


def test_awkward_names_of_folders_in_a_locale_that_cannot_spell_them(script, home, tmp_path):
    (awkward := tmp_path / "my mödels 模型").mkdir()
    folder = script(["Hm"], ["Yés"]).rename(awkward / "mödel")
    (awkward / "in.txt").write_bytes("é?".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(awkward)}
    files = ["--prompts", awkward / "in.txt", "--results", awkward / "out.jsonl"]
    finback("run", folder, *files, env=env)
    result = json.loads((awkward / "out.jsonl").read_bytes())
    assert (result["prompt"], result["text"]) == ("é?", "Yés")
    finback("build", folder, "-o", awkward / "büilt", "--max-model-len", 64, env=env)
    for runner in ("native", "onnxruntime"):
        done = finback("run", awkward / "büilt", "?", "--runner", runner, env=env)
        assert done.stdout == "Yés\n"


def test_a_folder_whose_name_is_not_utf8(folder, home, llm):
    moved = folder.rename(folder.with_name("caf\udce9"))
    assert np.array_equal(LLM(moved).logits(TOKENS), llm.logits(TOKENS))
    assert [file.path for file in list_files()] == sorted(home.rglob("*.safetensors"))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def replace_weights(folder, name):
    (folder / "model.safetensors").rename(folder / name)


def link_outside(folder):
    outside = (folder / "model.safetensors").rename(folder.parent / "elsewhere")
    (folder / "model.safetensors").symlink_to(outside)


def index_outside(folder):
    shard(folder)
    tiny.edit_json(
        folder / "model.safetensors.index.json", weight_map={"a": "../whole.safetensors"}
    )


def weights(edit):
    return lambda folder: tiny.edit_weights(folder, edit)


NORM = "model.norm.weight"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 5\n"
DAMAGE = {
    "model.safetensors is truncated": lambda f: cut(f / "model.safetensors", -10),
    "model.safetensors is truncated or": lambda f: cut(f / "model.safetensors", 0),
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_bytes(LFS),
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "has no model-00002-of": lambda f: shard(f)[1].unlink(),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "has no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "config.json is not valid JSON": lambda f: cut(f / "config.json", 50),
    "config.json must hold a JSON object": lambda f: (f / "config.json").write_bytes(b"[]"),
    "config.json is not UTF-8": lambda f: (f / "config.json").write_bytes(b'{"a": "\xe9"}'),
    "tokenizer.json is not a valid tokenizer": lambda f: cut(f / "tokenizer.json", 50),
    "generation_config.json: top_p": lambda f: tiny.edit_json(
        f / "generation_config.json", top_p="a"
    ),
    "GGUF": lambda f: replace_weights(f, "model-Q4_K_M.gguf"),
    "pickle": lambda f: replace_weights(f, "pytorch_model.bin"),
    "leads outside the model's folder": link_outside,
    "has no ../whole.safetensors": index_outside,
    f"has no tensor {NORM}": weights(lambda t: t.pop(NORM)),
    r"shape \[95\], but its config calls for \[96\]": weights(
        lambda t: t.update({NORM: t[NORM][1:]})
    ),
    f"{NORM} is stored as I32": weights(lambda t: t.update({NORM: t[NORM].astype(np.int32)})),
    "lm_head.weight holds values that are not finite": weights(
        lambda t: t["lm_head.weight"].put(777, np.nan)
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_model_gives_one_clear_error_and_leaves_nothing(folder, home, message):
    DAMAGE[message](folder)
    with pytest.raises(InputError, match=message):
        LLM(folder)
    left = [file for file in home.rglob("*") if file.is_file() and file.stat().st_size]
    assert not [file for file in left if ".imatrix." not in file.name]  # which never reads the head


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("r1-1.5", "Did you mean r1-1.5b"),
        ("", "not a short name, a folder or a Hub id"),
        ("./no/such/folder", "not a short name, a folder or a Hub id"),
        ("x" * 5000, "not a short name"),
        ("DeepSeek-R1-Q4_0.gguf", "There is no file"),
    ],
)
def test_a_name_that_leads_nowhere(model, message):
    with pytest.raises(InputError, match=message):
        LLM(model)


def test_a_file_in_place_of_its_folder(folder):
    with pytest.raises(InputError, match="Pass the model's folder"):
        LLM(folder / "model.safetensors")


def test_tensors_that_go_unused_are_mentioned(folder, caplog):
    tiny.edit_json(folder / "config.json", num_hidden_layers=1)
    LLM(folder)
    assert "12 tensors are not used" in caplog.text


def test_a_dummy_has_the_real_markers_and_needs_no_download(monkeypatch):
    monkeypatch.setattr("finback.hub.locate.HubRepo", None)
    llm = LLM("r1-1.5b", load_format="dummy", lazy=True)
    tokens = llm.prompter.prompt("hi").tokens
    assert (tokens[:2], tokens[-3:-1]) == ([151646, 151644], [151645, 151648])
    assert llm.tokenizer.size == 151936
