"""What only a GPU can show. These run with --gpu."""

import numpy as np
import pytest
import torch
from support import batches, oracle, tiny

from finback import LLM, SamplingParams

# The 1.5B's widths, so that the kernels run with the tiles and splits that they have in use.
WIDE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
TOKENS = tiny.tokens(900)


@pytest.fixture(scope="module", autouse=True)
def card(device):
    if not device.is_gpu:
        pytest.skip("needs a GPU, and --gpu")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save("qwen2", tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize(("precision", "bound"), [("int4", 1e-4), ("bf16", 64e-4)])
def test_true_widths_beside_transformers(wide, tmp_path, precision, bound):
    rounding = {"quantizer": "rtn"} if precision == "int4" else {}
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=0)
    prompts = [TOKENS[: 1 + 41 * n] for n in range(21)]
    with LLM(wide, precision=precision, enable_prefix_caching=False, **rounding) as llm:
        assert llm.plan.runner == "torch"
        logits, replies = llm.logits(TOKENS), llm.generate(prompts, params)
        assert [r.logprobs for r in llm.generate(prompts, params)] == [r.logprobs for r in replies]
        replies += llm.generate(prompts[-1:], params)
    rounded = tiny.rounded(wide, llm.plan.graph, tmp_path / "rounded", tiny.rtn16)
    assert oracle.mean_kl(oracle.logits(rounded, TOKENS), logits) < bound
    for prompt, reply in zip(
        [prompts[0], *[prompts[-1]] * 2], [replies[0], *replies[-2:]], strict=True
    ):
        exact = oracle.logits(rounded, prompt + reply.token_ids)[
            len(prompt) - 1 : -1, : tiny.TOKENS
        ]
        wanted = oracle.log_softmax(exact)[np.arange(30), reply.token_ids]
        assert np.abs([said.logprob for said in reply.logprobs] - wanted).mean() < 2 * bound**0.5


@pytest.mark.parametrize("experts", [False, True])
def test_queueing_a_step_never_waits_for_the_card(tiny_model, deepseek, experts):
    with LLM(deepseek("override") if experts else tiny_model("qwen2")) as llm:
        runner = llm.load().runner
        prompt, step = (
            batches.batch((TOKENS[:9], 0, [0])),
            batches.batch(([~0], 9, [1]), copies=[(0, 1)]),
        )
        prompt.to_sample = [
            batches.draw(8, history=[1], temperature=1, top_k=5, logprobs=2, given=3)
        ]
        torch.cuda.set_sync_debug_mode("error")
        try:
            handles = runner.submit(prompt), runner.submit(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [runner.collect(handle, {})[0].fault for handle in handles] == [None, None]


def test_the_pool_fills_the_share_and_closing_gives_it_back(tiny_model, device):
    before, total = device.room(1), torch.cuda.mem_get_info()[1]
    share = 1 - before / total / 2
    with LLM(tiny_model("qwen2"), gpu_memory_utilization=share) as llm:
        llm.generate([TOKENS], SamplingParams(max_tokens=5))
        assert 1 - device.room(1) / total == pytest.approx(share, abs=0.03)
    assert device.room(1) > before - 0.03 * total
