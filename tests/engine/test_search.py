"""GenAI's search options, compared with onnxruntime_genai itself."""

import numpy as np
import pytest
from support import genai, tiny

from finback import LLM, InputError, SamplingParams

PROMPT = tiny.tokens(40)


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    """A model with an end token that it says often, so that beams end at different lengths."""
    copy = tiny.copy(stock(), tmp_path_factory.mktemp("search") / "out")
    common = np.bincount(genai.greedy(copy, PROMPT, 60)[0][4:]).argmax()
    text = (copy / "genai_config.json").read_text(encoding="utf-8")
    changed = text.replace(
        f'"eos_token_id": {tiny.MARKERS.eos}', f'"eos_token_id": [{common}, {tiny.MARKERS.eos}]'
    )
    assert changed != text
    (copy / "genai_config.json").write_text(changed, encoding="utf-8")
    return copy


@pytest.mark.parametrize("runner", ["native", "torch", "onnxruntime"])
@pytest.mark.parametrize(
    "search",
    [
        {},
        {"min_length": 80},
        {"min_length": 100, "no_repeat_ngram_size": 1},
        {"min_length": 100, "no_repeat_ngram_size": 2, "repetition_penalty": 0.5},
        {"num_beams": 3, "min_length": 100},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 4, "num_return_sequences": 2, "early_stopping": False},
        {"num_beams": 2, "length_penalty": 6.0, "early_stopping": False, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_the_sequences_are_genais(folder, runner, search):
    search = {"do_sample": False, "max_length": 100} | search
    theirs = genai.generator(folder, **search)
    theirs.append_tokens(np.array(PROMPT, np.int32))
    while not theirs.is_done():
        theirs.generate_next_token()

    [best] = LLM(folder, runner=runner).generate([PROMPT], SamplingParams(**search))
    replies = [best, *(best.alternatives or ())]
    assert len(replies) == search.get("num_return_sequences", 1)
    for index, reply in enumerate(replies):
        ours = reply.token_ids[: -1 if reply.finish_reason == "stop" else None]
        assert ours == theirs.get_sequence(index).tolist()[len(PROMPT) :]


@pytest.mark.parametrize("reuse", [True, False])
def test_beams_share_pages_and_compute_each_token_once(tiny_model, monkeypatch, runner, reuse):
    llm = LLM(tiny_model("qwen2"), runner=runner, enable_prefix_caching=reuse)
    engine, steps = llm.load(), []
    submit = engine.runner.submit
    monkeypatch.setattr(
        engine.runner, "submit", lambda batch: (steps.append(batch), submit(batch))[1]
    )
    llm.generate([tiny.tokens(200)], SamplingParams(num_beams=4, max_tokens=10, ignore_eos=True))
    assert [len(batch.tokens) for batch in steps] == [200] + [4] * 9
    assert len(set(steps[-1].page_tables[0])) == 6 + 4 and engine.scheduler.pages.held == 0


def test_a_search_can_be_cancelled(script, runner):
    llm = LLM(script(["Hm"], ["on"], loop=True), runner=runner)
    stream = llm.stream("Go", SamplingParams(num_beams=2, ignore_eos=True))
    stream.cancel()
    assert stream.result().finish_reason == "abort" and llm.load().scheduler.pages.held == 0


@pytest.mark.parametrize(
    "options", [{"num_beams": 2, "do_sample": True}, {"num_return_sequences": 2}]
)
def test_what_beams_cannot_do(llm, options):
    with pytest.raises(InputError, match=r"[Bb]eam"):
        llm.chat("a", SamplingParams(**options))
