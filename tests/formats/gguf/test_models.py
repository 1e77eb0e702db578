"""GGUF files of each family give the logits of transformers on their dequantised weights."""

import numpy as np
import pytest
from support import gguf_files, oracle, tiny
from support.gguf_files import Type
from support.workout import workout

from finback import LLM, InputError, SamplingParams
from finback.evals.quality import measure_quality
from finback.formats.cache import list_files

TOKENS = tiny.tokens(70)
INT8_BOUNDS = {"llama-biased": 0.002, "deepseek": 0.006}  # as for these families in safetensors


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2", "qwen3", "llama-biased", "smollm3", "qwen3-moe-even", "deepseek"),
        *("phi3-even", "phi4-mini-even", "gpt-oss-even", "glm-even"),
    ],
)
def test_in_fp32_it_is_the_model_of_transformers(source, tmp_path, runner, name, caplog):
    llm = LLM(gguf_files.write(source(name), tmp_path / "m.gguf", Type.F32), runner=runner)
    assert oracle.relative_error(llm.logits(TOKENS), oracle.logits(source(name), TOKENS)) < 1e-4
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    "kind", [Type.BF16, Type.F16, Type.Q4_0, Type.Q5_1, Type.MXFP4], ids=lambda kind: kind.name
)
@pytest.mark.parametrize(
    ("name", "old"), [("llama-biased", False), ("deepseek", False), ("deepseek", True)]
)
def test_stored_weights_are_not_rounded_again(source, tmp_path, runner, name, old, kind):
    file = gguf_files.write(source(name), tmp_path / "m.gguf", kind, old_latents=old)
    exact = oracle.logits(gguf_files.dequantized(source(name), file, tmp_path / "exact"), TOKENS)
    assert oracle.median_kl(exact, LLM(file, runner=runner).logits(TOKENS)) < INT8_BOUNDS[name]


def test_gpt_oss_keeps_its_mxfp4_experts(source, tmp_path, runner):
    folder = source("gpt-oss-even")
    file = gguf_files.write(folder, tmp_path / "m.gguf", Type.MXFP4)
    exact = oracle.logits(gguf_files.dequantized(folder, file, tmp_path / "exact"), TOKENS)
    assert (
        oracle.median_kl(exact, LLM(file, runner=runner).logits(TOKENS)) < INT8_BOUNDS["deepseek"]
    )


def test_shards_and_fused_tensors_change_nothing(source, tmp_path):
    def fuse(_, tensors):
        for whole, parts, axis in (
            ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ):
            for name in [name for name in tensors if f".{parts[0]}." in name]:
                each = [tensors.pop(name.replace(parts[0], part)) for part in parts]
                tensors[name.replace(parts[0], whole)] = np.concatenate(each, axis)

    for name in ("llama-biased", "deepseek"):
        wanted = LLM(gguf_files.write(source(name), tmp_path / "plain.gguf")).logits(TOKENS)
        first = gguf_files.write(
            source(name), tmp_path / f"{name}.gguf", edit=fuse, shard_tensors=9
        )
        second = first.with_name(first.name.replace("00001", "00002", 1))
        assert np.array_equal(LLM(second).logits(TOKENS), wanted)


def test_it_writes_no_copy_unless_it_does_not_fit_in_memory(source, tmp_path, home):
    file = gguf_files.write(source("deepseek"), tmp_path / "m.gguf")
    whole = LLM(file)
    assert not home.exists() and not whole.plan.size.mapped
    mapped = LLM(file, max_memory=whole.plan.size.least_memory - 1, max_model_len=96)
    assert [each.variant for each in list_files()] == ["Q8_0-stored"]
    assert np.array_equal(mapped.logits(TOKENS), whole.logits(TOKENS))


def test_all_that_works_on_other_models_works(file, eager_drafts):
    plain, drafted = (workout(LLM(file, method=method)) for method in ("none", "ngram"))
    assert all(drafted[name].token_ids == reply.token_ids for name, reply in plain.items())
    assert LLM(file, precision="int4", lazy=True).plan.precision == "int4-imatrix"
    assert LLM(file, precision="int8", lazy=True).plan.precision == "Q8_0"


def test_its_text_settings_come_from_the_file(source, tmp_path):
    def edit(keys, _):
        keys |= {"general.sampling.temp": 0.7, "tokenizer.ggml.eot_token_id": 77}

    ours, theirs = (
        LLM(gguf_files.write(source("qwen2"), tmp_path / "m.gguf", edit=edit)),
        LLM(source("qwen2")),
    )
    assert ours.prompter.prompt("Is 221 <think> prime?") == theirs.prompter.prompt(
        "Is 221 <think> prime?"
    )
    assert ours.requests.resolver.sampling(SamplingParams()).temperature == 0.7
    assert 77 in ours.model.end_tokens and ours.model.vocabulary == tiny.TOKENS


def test_quality_is_measured_against_a_named_reference(source, file):
    with pytest.raises(InputError, match="--reference"):
        measure_quality(LLM(file, lazy=True), None, 100)
    report = measure_quality(LLM(file, lazy=True), None, 100, str(source("qwen2")))
    assert (report.precision, report.reference_precision) == ("Q8_0", "fp32")
    assert 0 < report.scores.mean_kl < 0.01


def test_it_outlives_its_file(file):
    llm, wanted = LLM(file), LLM(file).logits(TOKENS)
    file.unlink()
    assert np.array_equal(llm.logits(TOKENS), wanted)
