"""Penalties that count only the last tokens, as llama.cpp's and Ollama's do."""

import numpy as np
import pytest
from support import tiny

from finback import LLM, SamplingParams
from finback.options.foreign.http import translated


@pytest.mark.parametrize("window", [0, 1, 5, 64])
def test_each_token_is_the_best_under_the_penalties_of_its_window(tiny_model, runner, window):
    llm, prompt = LLM(tiny_model("qwen2"), precision="fp32", runner=runner), tiny.tokens(70)
    penalties = {"repetition_penalty": 3, "frequency_penalty": 1, "penalty_window": window}
    params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, **penalties)
    tokens = prompt + llm.generate([prompt], params)[0].token_ids
    for end, logits in list(enumerate(llm.logits(tokens[:-1])[:, : tiny.TOKENS], 1))[69:]:
        first = max(end - window, 0) if window else 0
        seen = list(set(tokens[first:end]))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 3, logits[seen] * 3)
        np.subtract.at(logits, tokens[max(first, 70) : end], 1)
        assert logits.argmax() == tokens[end]


@pytest.mark.parametrize(
    ("body", "own"),
    [
        ({"repeat_penalty": 1.1}, (1.1, 64)),
        ({"repeat_penalty": 1.1, "repeat_last_n": 9}, (1.1, 9)),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, (1.1, 0)),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, (1, None)),
        ({"repetition_penalty": 1.1}, (1.1, None)),
    ],
)
def test_llama_cpps_names_bring_its_window(body, own):
    found = translated(body)
    assert (found["repetition_penalty"], found.get("penalty_window")) == own
