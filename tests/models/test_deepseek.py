"""DeepSeek-V3 against transformers, as it is and quantised."""

import numpy as np
import pytest
from support import oracle, tiny

from finback import LLM, SamplingParams

TOKENS = tiny.tokens(300)


@pytest.mark.parametrize("variant", ["plain", "awkward"])
def test_logits_match_through_prefill_decode_and_cache_hits(deepseek, variant, runner):
    folder = deepseek(variant)
    wanted = oracle.logits(folder, TOKENS)
    options = {"precision": "fp32", "method": "ngram", "max_num_batched_tokens": 70}
    with LLM(folder, runner=runner, **options) as llm:
        assert oracle.relative_error(llm.logits(TOKENS), wanted) < 1e-4
        params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
        [reply] = llm.generate([TOKENS[:250]], params)
    assert reply.usage.cached_tokens == 249
    following = oracle.logits(folder, TOKENS[:250] + reply.token_ids)[249:-1, : tiny.TOKENS]
    assert reply.token_ids == following.argmax(1).tolist()
    scores = [entry.logprob for entry in reply.logprobs]
    np.testing.assert_allclose(scores, oracle.log_softmax(following).max(1), atol=1e-4)


@pytest.mark.parametrize("form", ["fp8", "excluded", "override", "global"])
def test_quantised_models_match_their_dequantised_weights(deepseek, form, runner):
    wanted = oracle.logits(deepseek(form, exact=True), TOKENS)
    with LLM(deepseek(form), precision="fp32", runner=runner) as llm:
        logits, name = llm.logits(TOKENS), llm.plan.precision
    assert ("mxfp4" in name) == (form != "fp8")
    assert ("fp8" in name) == (runner == "torch" and form in ("fp8", "override"))
    if runner == "native" and form != "fp8":  # its activations are at 8 bits
        assert oracle.median_kl(wanted, logits) < 0.002
    else:
        assert oracle.relative_error(logits, wanted) < 1e-4


@pytest.mark.parametrize(
    ("form", "precision", "name", "bound"),
    [
        ("fp8", None, "int8", 0.006),
        ("fp8", "int4", "int4-lookup", 0.3),
        ("override", None, "mxfp4+int8", 0.006),
    ],
)
def test_on_a_cpu_fp8_becomes_integers(deepseek, isa, form, precision, name, bound):
    wanted = oracle.logits(deepseek(form, exact=True), TOKENS)
    with LLM(deepseek(form), precision=precision) as llm:
        assert llm.plan.precision == name
        assert oracle.median_kl(wanted, llm.logits(TOKENS)) < bound


@pytest.mark.parametrize(("form", "precision"), [("awkward", "int4"), ("excluded", "int8")])
def test_on_torch_integers_match_their_rounded_weights(deepseek, tmp_path, form, precision):
    with LLM(deepseek(form), precision=precision, runner="torch") as llm:
        logits = llm.logits(TOKENS)
    source = deepseek(form, exact=form != "awkward")
    rounded = tiny.rounded(source, llm.plan.graph, tmp_path / "rounded")
    assert oracle.median_kl(oracle.logits(rounded, TOKENS), logits) < 1e-5  # the cache is fp16


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("awkward", {"precision": "fp32"}),
        ("fp8", {"precision": "int4"}),
        ("override", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_same_seed_same_text(deepseek, form, options):
    prompts = [TOKENS[:length] for length in (270, 5, 40, 255)]
    params = SamplingParams(max_tokens=10, temperature=1, seed=3, logprobs=2, ignore_eos=True)
    with LLM(deepseek(form), threads=1, enable_prefix_caching=False, **options) as llm:
        alone = [llm.generate([prompt], params)[0].logprobs for prompt in prompts]
    for threads, rows in ((3, 7), (2, 300)):
        with LLM(deepseek(form), threads=threads, max_num_batched_tokens=rows, **options) as llm:
            for _ in range(2):
                assert [reply.logprobs for reply in llm.generate(prompts, params)] == alone
