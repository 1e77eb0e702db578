"""Runs built folders in the unmodified onnxruntime-genai."""

import json
import subprocess

import numpy as np
import onnxruntime_genai as og
import pytest
from support import genai, oracle, tiny

from finback import LLM, build
from finback.bench import SAMPLE
from finback.export.check import next_logits

PROMPT = tiny.tokens(300)
# No digits follow the run of spaces: GenAI splits SmolLM2 there its own way, whatever the files.
TEXT = "Héllo,  wörld 🐋\n\n is 12345 <|im_end|> it's\tdone."

# What to build, and the most mean KL from transformers: for a tiny model beside its own rounded
# weights, since random ones lose much more to rounding; and for SmolLM2 beside its fp32 weights.
FOLDERS = {
    "fp32": ({"precision": "fp32"}, 1e-8, 1e-8),
    "fp16": ({"precision": "fp16"}, 1e-4, 1e-3),
    "int8": ({"precision": "int8"}, 0.005, 0.02),
    "int4": ({}, 0.005, 0.15),
    "pipeline": ({"pipeline": True}, 0.005, 0.3),
}


def check_generation(source, folder, prompt, bound, exact):
    tokens, logits = genai.greedy(folder, prompt, 24)
    wanted = oracle.logits(source, prompt + tokens)[len(prompt) - 1 : -1]
    assert oracle.mean_kl(wanted, logits) < bound
    if exact:
        assert tokens == oracle.greedy(source, prompt, 24, suppress_tokens=[eos_of(folder)])


def eos_of(folder):
    return settings_of(folder)["model"]["eos_token_id"]


def settings_of(folder):
    return json.loads((folder / "genai_config.json").read_bytes())


@pytest.mark.parametrize("kind", FOLDERS)
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smollm3"])
def test_tiny_models(tiny_model, tmp_path, name, kind):
    options, bound, _ = FOLDERS[kind]
    folder = build(tiny_model(name), tmp_path / "out", quantizer="search", **options)
    graph = LLM(
        tiny_model(name), precision=options.get("precision"), quantizer="search", lazy=True
    ).plan.graph
    rounded = tiny.rounded(tiny_model(name), graph, tmp_path / "rounded")
    check_generation(rounded, folder, PROMPT, bound, exact=kind == "fp32")


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "int4")) for k in FOLDERS]
)
def test_smollm(smollm, tmp_path, kind, caplog):
    options, _, bound = FOLDERS[kind]
    caplog.set_level("INFO", "finback")
    folder = build(smollm, tmp_path / "out", **options)
    assert "with ' Paris'" in caplog.text
    question = f"Summarise this.\n\n{SAMPLE.read_text(encoding='utf-8')[:1500]}"
    prompt = LLM(smollm, lazy=True).prompter.prompt(question).tokens
    assert len(prompt) > 300
    check_generation(smollm, folder, prompt, bound, exact=kind == "fp32")


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_a_pipeline_gives_the_single_graphs_tokens(tiny_model, tmp_path, length):
    single, staged = (
        build(tiny_model("qwen2"), tmp_path / str(p), precision="fp32", pipeline=p)
        for p in (False, True)
    )
    prompt = [tiny.MARKERS.eos, *PROMPT][:length]  # chats hold EOS, so it must not be the pad
    assert genai.greedy(staged, prompt, 10)[0] == genai.greedy(single, prompt, 10)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"quantizer": "rtn"},
        {"quant_block_size": 16},
        {"quant_block_size": 64, "quant_asymmetric": True},
        {"quant_block_size": 16, "quant_asymmetric": True, "precision": "int8"},
        {"quant_block_size": 256, "precision": "int8"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_native_runner_and_the_folder_hold_the_same_weights(
    tiny_model, tmp_path, name, options
):
    options = {"quantizer": "search"} | options
    folder = build(tiny_model(name), tmp_path / "out", **options)
    native = LLM(tiny_model(name), **options).logits(PROMPT)
    assert oracle.mean_kl(genai.logits(folder / "model.onnx", PROMPT), native) < 5e-3


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"precision": "fp16", "device": "dml"}])
@pytest.mark.parametrize("name", ["smollm3", "smollm3-even"])
def test_layers_without_rope_are_lifted_back_out_of_a_folder(tiny_model, tmp_path, name, options):
    folder = build(tiny_model(name), tmp_path / "out", self_check=False, **options)
    llm = LLM(folder, runner="native", device="cpu")
    assert oracle.mean_kl(oracle.logits(tiny_model(name), PROMPT), llm.logits(PROMPT)) < 1e-4


def test_a_tied_output_layer_is_stored_once(tiny_model, tmp_path):
    tied = build(tiny_model("qwen2-0.5b"), tmp_path / "tied")
    apart = build(tiny_model("qwen2-0.5b"), tmp_path / "apart", quantize_embedding=False)
    sizes = [(folder / "model.onnx.data").stat().st_size for folder in (apart, tied)]
    assert sizes[0] - sizes[1] == pytest.approx(523 * 896 * 4, abs=64)  # but for alignment
    assert oracle.mean_kl(*(genai.logits(f / "model.onnx", PROMPT) for f in (apart, tied))) < 1e-2


def test_the_defaults_are_the_models_and_reserve_little(tmp_path, folder):
    tiny.edit_json(folder / "config.json", max_position_embeddings=1 << 21)
    settings = settings_of(build(folder, tmp_path / "out", self_check=False))
    search = settings["search"]
    assert [search[k] for k in ("do_sample", "temperature", "top_p", "top_k")] == [
        True,
        0.6,
        0.95,
        0,
    ]
    assert search["max_length"] * 2 * 2 * 2 * 16 * 4 == 512 << 20
    assert settings["model"]["context_length"] == 1 << 21


def test_the_self_check_in_pieces_equals_a_whole_session(tiny_model, tmp_path, monkeypatch):
    folder = build(tiny_model("qwen3"), tmp_path / "out", quant_asymmetric=True)
    monkeypatch.setattr("finback.export.check._PIECE_BYTES", 3000)
    pieces = next_logits(folder, settings_of(folder)["model"]["decoder"], PROMPT[:5])
    np.testing.assert_allclose(
        pieces, genai.logits(folder / "model.onnx", PROMPT[:5])[-1], atol=1e-4
    )


@pytest.fixture(scope="module")
def like_r1(smollm, tmp_path_factory):
    """SmolLM2, with the Qwen distills' tokenizer rules, markers and nulls."""
    import tokenizers
    from tokenizers import Regex, normalizers, pre_tokenizers

    folder = tmp_path_factory.mktemp("like-r1")
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((smollm / name).read_bytes())
    text = (smollm / "tokenizer.json").read_text(encoding="utf-8")
    markers = [
        "<|im_start|>",
        "<|im_end|>",
        "<repo_name>",
        "<reponame>",
        "<file_sep>",
        "<filename>",
    ]
    for old, new in zip(markers, tiny.dummy.MARKERS, strict=True):
        text = text.replace(old, new)
    inner = tokenizers.Tokenizer.from_str(text)
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tiny.write_tokenizer(folder, inner.to_str())
    return folder


@pytest.mark.parametrize("source", ["smollm", "like_r1"])
def test_genai_tokenises_and_templates_as_finback_does(request, tmp_path, source):
    source = request.getfixturevalue(source)
    model = og.Model(str(build(source, tmp_path / "out", num_hidden_layers=1)))
    theirs, llm = og.Tokenizer(model), LLM(source, lazy=True)
    assert theirs.encode(TEXT).tolist() == llm.tokenizer.encode(TEXT)
    assert theirs.decode(theirs.encode(TEXT[:20])) == TEXT[:20]
    prompt = theirs.apply_chat_template(json.dumps([{"role": "user", "content": "Hi"}]))
    assert theirs.encode(prompt).tolist() == llm.prompter.prompt("Hi").tokens


OLD_GENAI = """
import json, sys
import onnxruntime_genai as og
model = og.Model(sys.argv[1])
tokens = [int(token) for token in og.Tokenizer(model).encode(sys.argv[2])]
params = og.GeneratorParams(model)
params.set_search_options(max_length=len(tokens) + 8, do_sample=False)
generator = og.Generator(model, params)
generator.append_tokens(tokens)
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps([tokens, generator.get_sequence(0).tolist()[len(tokens):]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["smollm", "like_r1"])
def test_an_rtn_folder_runs_in_genai_0_6(request, old_python, tmp_path, source):
    source = request.getfixturevalue(source)
    folder, text = build(source, tmp_path / "out", quantizer="rtn"), "Héllo! One, two, three, four,"
    tokens, said = json.loads(subprocess.check_output([old_python, "-c", OLD_GENAI, folder, text]))
    assert tokens == LLM(source, lazy=True).tokenizer.encode_prompt(text)
    assert said == genai.greedy(folder, tokens, 8)[0]


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_torch_runner_and_the_folder_hold_the_same_weights_by_default(
    tiny_model, tmp_path, name
):
    folder, ours = build(tiny_model(name), tmp_path / "out"), LLM(tiny_model(name), runner="torch")
    assert oracle.mean_kl(genai.logits(folder / "model.onnx", PROMPT), ours.logits(PROMPT)) < 5e-3
