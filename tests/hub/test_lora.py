"""A merged LoRA adapter gives the logits that PEFT gives with the adapter attached."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import deepseek, genai, gguf_files, oracle, tiny
from support.gguf_files import Type
from support.hub import Hub
from support.shell import finback

from finback import LLM, InputError, build
from finback.api.identity import identity
from finback.formats.cache import list_files

TOKENS = tiny.tokens(50)
TIED = {"tie_word_embeddings": True}


def train(base, folder, seed=0, **settings):
    return oracle.lora_logits(base, folder, TOKENS, seed, **settings)


def as_gguf(adapter, base, path, architecture):
    """Writes the adapter as llama.cpp's convert_lora_to_gguf.py does."""
    config, tensors = json.loads((base / "config.json").read_bytes()), {}
    for name, values in load_file(adapter / "adapter_model.safetensors").items():
        module, half = re.fullmatch(r"base_model\.model\.(.+)\.lora_(.)\.weight", name).groups()
        theirs = gguf_files.their_name(f"{module}.weight", architecture, 9)
        order = gguf_files.permuted(values, module, config, architecture * (half == "B"))
        tensors[f"{theirs}.lora_{half.lower()}"] = values[order]
    keys = {"general.architecture": architecture, "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    return gguf_files.save(path, keys, tensors)


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """A Llama, whose GGUF files permute rows, with an adapter in both formats and PEFT's logits."""
    base, root = tiny_model("llama-even"), tmp_path_factory.mktemp("lora")
    wanted = train(base, root / "peft")
    assert oracle.mean_kl(wanted, oracle.logits(base, TOKENS)) > 0.05
    return base, root / "peft", as_gguf(root / "peft", base, root / "lora.gguf", "llama"), wanted


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen2", {}, {}),
        ("qwen3", {}, {"use_rslora": True}),
        ("qwen2", {}, {"bias": "all", "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 1}}),
        ("phi4", {}, {"use_dora": True}),
        ("gpt-oss", {}, {"target_modules": ["q_proj", "v_proj"]}),
        ("glm", {}, {"target_modules": ["q_b_proj", "kv_b_proj", "o_proj"]}),
        ("qwen2", {}, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("qwen2", TIED, {"target_modules": ["embed_tokens"]}),
        ("qwen2", TIED, {"target_modules": ["lm_head"]}),
        ("qwen2", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_logits_are_pefts(tmp_path, name, changes, settings, caplog):
    base = tiny.save(name, tmp_path / "base", **changes)
    wanted = train(base, tmp_path / "lora", **settings)
    error = oracle.relative_error(
        LLM(base, lora=tmp_path / "lora", precision="fp32").logits(TOKENS), wanted
    )
    print(f"{error:.1e}")
    assert error < 1e-4 and oracle.relative_error(oracle.logits(base, TOKENS), wanted) > 0.01
    assert "not used" not in caplog.text


def test_either_adapter_fits_either_model(tuned, tmp_path, runner):
    base, *adapters, wanted = tuned
    for model in (base, gguf_files.write(base, tmp_path / "m.gguf", Type.F32)):
        for adapter in adapters:
            llm = LLM(model, lora=adapter, precision="fp32", runner=runner)
            assert oracle.relative_error(llm.logits(TOKENS), wanted) < 1e-4


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama-even", ["q_proj", "up_proj", "embed_tokens"]), ("glm-even", ["kv_b_proj"])],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantised_model_holds_the_changed_matrices_in_8_bits(
    tiny_model, tmp_path, runner, name, targets
):
    file = gguf_files.write(tiny_model(name), tmp_path / "m.gguf", Type.Q4_0)
    exact = gguf_files.dequantized(tiny_model(name), file, tmp_path / "exact")
    wanted = train(exact, tmp_path / "lora", target_modules=targets)
    llm = LLM(file, lora=tmp_path / "lora", runner=runner)
    for param in (param for node in llm.plan.graph.nodes for param in node.matrices):
        assert param.encoding.bits >= 8 or param.name.split(".")[-2] not in targets
    assert oracle.median_kl(wanted, llm.logits(TOKENS)) < 0.004


def test_the_default_quantiser_calibrates_on_the_merged_weights(tuned, tmp_path, runner):
    import peft

    base, adapter, *_ = tuned
    merged = tiny.copy(base, tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(oracle.model(base), adapter)
    adapted.merge_and_unload().save_pretrained(merged)
    LLM(base, runner=runner).close()  # leaves the base model's imatrix in the cache
    ours, theirs = LLM(base, lora=adapter, runner=runner), LLM(merged, runner=runner)
    assert oracle.mean_kl(theirs.logits(TOKENS), ours.logits(TOKENS)) < 1e-3


def test_an_fp8_model(tuned, tmp_path, runner):
    folder, exact = deepseek.quantize(tuned[0], tmp_path / "fp8", "fp8", block=32)
    wanted = train(exact, tmp_path / "lora", target_modules=["k_proj", "gate_proj"])
    llm = LLM(folder, lora=tmp_path / "lora", precision="fp32", runner=runner)
    assert oracle.relative_error(llm.logits(TOKENS), wanted) < 1e-4


def test_a_gguf_adapter_of_stacked_experts(tiny_model, tmp_path):
    random, base = np.random.default_rng(0), tiny_model("qwen3-moe-even")
    a, b = (random.normal(0, 0.2, (6, *shape)).astype(np.float32) for shape in ((3, 96), (64, 3)))

    def merge(tensors):
        for expert, update in enumerate(b @ a):
            tensors[f"model.layers.1.mlp.experts.{expert}.up_proj.weight"] += 2 * update

    tiny.edit_weights(merged := tiny.copy(base, tmp_path / "merged"), merge)
    keys = {"general.architecture": "qwen3moe", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    factors = {"blk.1.ffn_up_exps.weight.lora_a": a, "blk.1.ffn_up_exps.weight.lora_b": b}
    llm = LLM(base, lora=gguf_files.save(tmp_path / "lora.gguf", keys, factors), precision="fp32")
    assert oracle.relative_error(llm.logits(TOKENS), oracle.logits(merged, TOKENS)) < 1e-4


def test_a_modelfiles_adapter(tuned, tmp_path, monkeypatch):
    base, _, adapter, wanted = tuned
    file = gguf_files.write(base, tmp_path / "m.gguf", Type.F32)
    gguf_files.add_to_ollama(tmp_path, "tuned:latest", file, adapter=adapter)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert oracle.relative_error(LLM("tuned").logits(TOKENS), wanted) < 1e-4


def test_build_merges_an_adapter_from_the_hub(tuned, tmp_path):
    base, adapter, _, wanted = tuned
    hub = Hub({file.name: file.read_bytes() for file in adapter.iterdir()})
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    arguments = ("build", base, "--lora", "acme/tiny", "-p", "fp32", "-o", tmp_path / "out")
    try:
        finback(*arguments, env=env)
    finally:
        hub.stop()
    finback(*arguments, "--no-self-check", env=env)  # from the cache
    assert oracle.relative_error(genai.logits(tmp_path / "out/model.onnx", TOKENS), wanted) < 1e-4


def test_packed_copies_and_stored_results_follow_the_adapter(tuned, tmp_path, home):
    base, adapter, identities = tuned[0], tmp_path / "lora", set()
    for seed in (None, 1, 2, None):
        wanted = train(base, adapter, seed) if seed else oracle.logits(base, TOKENS)
        llm = LLM(base, lora=seed and adapter, precision="int8")
        assert oracle.mean_kl(wanted, llm.logits(TOKENS)) < 0.004
        identities.add(identity(llm.model))
    assert len(identities) == 3 and len(list_files()) == 2
    finback("models", "rm", base)
    assert not list_files()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type should be"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"alpha_pattern": {"(": 1}}, "no regex"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tuned, tmp_path, changes, cause):
    adapter = tiny.copy(tuned[1], tmp_path / "lora")
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=cause):
        LLM(tuned[0], lora=adapter, lazy=True)


def test_a_wrong_pairing_is_refused_before_anything_loads(tuned, tiny_model, tmp_path):
    base, peft, file, _ = tuned
    for model, adapter, cause in [
        (tiny_model("llama"), peft, r"does not fit .*_proj\.weight is \["),
        (tiny_model("qwen2-even"), file, "architecture 'llama'"),
        (tiny_model("glm-even"), peft, "does not fit"),
        (base, base, "has no adapter_config.json"),
        (base, gguf_files.write(base, tmp_path / "m.gguf"), "not a LoRA adapter"),
        (base, "./nowhere", "not a folder, a file or a Hub id"),
        (build(base, tmp_path / "onnx", precision="fp32"), peft, "is ONNX"),
        (peft, None, "Open its base model"),
        (file, None, "Open its base model"),
    ]:
        with pytest.raises(InputError, match=cause):
            LLM(model, lora=adapter, lazy=True)
