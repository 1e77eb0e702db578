import json

import pytest
from support import oracle
from support.shell import finback

from finback import LLM
from finback.bench import SAMPLE


def test_the_figures_are_those_that_transformers_gives(tiny_model):
    import torch

    folder, flags = tiny_model("qwen3"), ["--quantizer", "rtn", "--tokens", 300]
    report = json.loads(finback("eval", "quality", folder, *flags, "--json").stdout)
    llm = LLM(folder, quantizer="rtn")
    [window] = llm.model.read_windows(SAMPLE, 300)
    exact, rough = oracle.logits(folder, window)[:, :500], llm.logits(window)[:, :500]
    loss = torch.nn.functional.cross_entropy(torch.tensor(exact[:-1]), torch.tensor(window[1:]))

    assert (report["precision"], report["reference_precision"]) == ("int4-rtn", "fp32")
    assert report["mean_kl"] == pytest.approx(oracle.mean_kl(exact, rough), rel=1e-3)
    assert report["same_top_token"] == pytest.approx((exact.argmax(1) == rough.argmax(1)).mean())
    assert report["reference_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert report["size"] / report["reference_size"] == pytest.approx(4.5 / 32, rel=1e-3)
    assert f"{report['mean_kl']:.4f}" in finback("eval", "quality", folder, *flags).stdout
