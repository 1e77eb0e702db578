"""A model with one damaged file either still works, or is refused with that file's name."""

import json

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import damage, tiny

from finback import LLM, FinbackError, InputError, SamplingParams, build
from finback.formats.onnx.graph_file import GraphFile
from finback.hub.catalog import CATALOG
from finback.models.registry import parse_config

INDEX = "model.safetensors.index.json"
# Faults that only show once the model runs, when no one file can be blamed.
LATE = ("logits that are not finite", "has room for", "no chat template", "ids run from")


@pytest.fixture(scope="module")
def folders(tiny_model, deepseek, tmp_path_factory):
    root = tmp_path_factory.mktemp("damaged")
    tiny.copy(tiny_model("qwen3"), root / "dense")
    tiny.copy(deepseek("fp8"), root / "deepseek")
    tiny.copy(deepseek("override"), root / "quark")
    build(tiny_model("qwen2-even"), root / "onnx", max_model_len=64, self_check=False)
    build(tiny_model("qwen2-even"), root / "staged", pipeline=True, max_model_len=128)

    whole = tiny.copy(tiny_model("qwen3"), root / "sharded") / "model.safetensors"
    tensors = load_file(whole.rename(root / "whole.safetensors"))
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == file}, whole.with_name(file))
    tiny.write_json(whole.with_name(INDEX), {"metadata": {}, "weight_map": homes})
    return root


def answer(folder):
    with LLM(folder, threads=1, kv_cache_memory=1 << 20) as llm:
        return llm.chat("a", SamplingParams(max_tokens=2, seed=1)).token_ids


def check(path, spoilt, examples):
    answer(path.parent)

    @settings(max_examples=examples)
    @given(spoilt)
    def with_each(data):
        with damage.holding(path, data), damage.works_or_names(path.parent, *LATE):
            answer(path.parent)

    with_each()


@pytest.mark.parametrize(
    "name",
    [
        "dense/config.json",
        "dense/generation_config.json",
        "dense/tokenizer_config.json",
        "dense/tokenizer.json",
        "deepseek/config.json",
        f"sharded/{INDEX}",
        "onnx/genai_config.json",
        "staged/genai_config.json",
        "quark/config.json",
    ],
)
def test_a_json_file(folders, name):
    most = 10 if name.endswith(("tokenizer.json", INDEX)) else 60
    check(folders / name, damage.json_file((folders / name).read_bytes(), most), 60)


@pytest.mark.parametrize("model", ["dense", "deepseek"])
def test_a_safetensors_header(folders, model):
    path = min((folders / model).glob("*.safetensors"))
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])

    def with_header(text):
        return len(text).to_bytes(8, "little") + text + data[end:]

    def as_other_type(name, dtype):
        return json.dumps(damage.changed(header, (name, "dtype"), dtype)).encode()

    names = st.sampled_from(sorted(header.keys() - {"__metadata__"}))
    retyped = st.builds(as_other_type, names, st.sampled_from(["I32", "U8", "F8_E5M2", "BF16"]))
    headers = (damage.one_value(header) | retyped).map(with_header)
    check(path, headers | damage.some_bytes(data[:end]).map(lambda head: head + data[end:]), 60)


def test_an_onnx_graph(folders):
    path = folders / "onnx/model.onnx"
    model = onnx.load(path, load_external_data=False)
    changes = st.sampled_from(list(damage.graph_changes(model)))
    changed = changes.map(lambda change: damage.changed_graph(model, *change))
    check(path, changed | damage.some_bytes(path.read_bytes()), 100)


def test_an_onnx_node_whose_name_is_not_text(folders, tmp_path):
    data = (folders / "onnx/model.onnx").read_bytes()
    (path := tmp_path / "model.onnx").write_bytes(data.replace(b"MatMulNBits", b"MatMul\xffBits"))
    with pytest.raises(InputError, match="damaged node"):
        GraphFile(path)


@pytest.mark.parametrize("model", ["dense", "sharded", "onnx"])
def test_any_one_file_missing_empty_or_a_folder(folders, model, tmp_path):
    folder = tiny.copy(folders / model, tmp_path / "model")
    for path in list(folder.iterdir()):
        kept = path.rename(tmp_path / "kept")
        for spoil in (lambda _: None, type(path).touch, lambda p: (p.unlink(), p.mkdir())):
            spoil(path)
            with damage.works_or_names(path.name, "no chat template"):
                answer(folder)
        path.rmdir()
        kept.rename(path)


@pytest.mark.parametrize("name", ["r1-8b", "r1-0528-8b", "r1-0528", "gpt-oss-20b", "phi-4-mini"])
def test_every_value_in_every_field_of_a_config(name):
    """No config value may cause an overflow or an endless loop."""
    sound = CATALOG[name].config | {"head_dim": 128, "use_sliding_window": True}
    sound |= {"sliding_window": 4096, "rope_theta": 1e4}
    for place in damage.places(sound):
        for value in damage.VALUES:
            with damage.works_or_names("config.json: "):
                config = parse_config(damage.changed(sound, place, value), "config.json")
                assert 0 < config.num_hidden_layers <= 1024 and config.context > 0
                assert all(0 < frequency < 1e30 for frequency in config.rope.frequencies)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("graph", "initializer", 0, "data_type"), damage.ABSENT),
        (("graph", "initializer", 0, "dims", 0), -1),
        (("graph", "initializer", 0, "data_location"), damage.ABSENT),
        (("graph", "initializer", 0, "external_data", 1, "value"), "x"),
        (("graph", "initializer", 0, "external_data", 1, "value"), "-1"),
        (("graph", "input", 0, "type", "tensor_type", "elem_type"), 99),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(folders, tmp_path, path, value):
    model = onnx.load(folders / "onnx/model.onnx", load_external_data=False)
    (tmp_path / "model.onnx").write_bytes(damage.changed_graph(model, path, value))
    name = getattr(model.graph, path[1])[0].name
    with pytest.raises(InputError, match=f"model.onnx is damaged at {name}"):
        GraphFile(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("file", "place", "value", "message"),
    [
        ("tokenizer.json", ("model", "continuing_subword_prefix"), "%s", "not a valid tokenizer"),
        ("tokenizer_config.json", ("bos_token",), "\ud800", "should be valid Unicode"),
        ("tokenizer_config.json", ("chat_template",), "{% if %}", "has a mistake in line 1"),
        ("tokenizer_config.json", ("chat_template",), "{{" + "(" * 999, "cannot be compiled"),
        ("tokenizer_config.json", ("chat_template",), "{{ 1 / 0 }}", "failed on these messages"),
    ],
)
def test_what_a_library_fails_on_is_blamed_on_its_file(folder, file, place, value, message):
    document = damage.changed(json.loads((folder / file).read_bytes()), place, value)
    (folder / file).write_bytes(json.dumps(document).encode())
    with pytest.raises(FinbackError, match=f"{file}.* {message}"):
        answer(folder)
