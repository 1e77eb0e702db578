"""/v1/completions and the tokenizer's routes, on a tiny random model beside transformers."""

import numpy as np
import openai
import pytest
from support import oracle, tiny
from support.server import serve

from finback import LLM, SamplingParams

TEXT = "Once upon a time, 5 € bought"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["-p", "fp32", "--served-model-name", "tiny", "--max-num-batched-tokens", 16]
    with serve(tiny_model("qwen2"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def local(tiny_model):
    with LLM(tiny_model("qwen2"), precision="fp32") as llm:
        yield llm


@pytest.fixture
def complete(server):
    """A reply, once it has been shown to be the same streamed and not."""

    def both_ways(prompt, **fields):
        create = server.openai().completions.create
        fields = {"max_tokens": 8, "seed": 1, "ignore_eos": True} | fields
        whole = create(model="tiny", prompt=prompt, extra_body=fields)
        chunks = list(create(model="tiny", prompt=prompt, extra_body=fields, stream=True))
        for index, choice in enumerate(whole.choices):
            own = [c for chunk in chunks for c in chunk.choices if c.index == index]
            assert (choice.index, choice.text) == (index, "".join(c.text for c in own))
            assert own[-1].finish_reason == choice.finish_reason
            for key, values in choice.logprobs or ():
                assert values == [value for c in own for value in getattr(c.logprobs, key)]
        return whole

    return both_ways


@pytest.mark.parametrize(
    "prompts",
    [TEXT, [TEXT, "Hi"], [5, 6, 7], [[5, 6, 7], [8]]],
    ids=["text", "texts", "ids", "lists"],
)
def test_every_form_of_prompt_gives_what_python_gives(complete, local, prompts):
    each = [prompts] if prompts in (TEXT, [5, 6, 7]) else prompts
    replies = local.generate(each, SamplingParams(max_tokens=8, seed=1, ignore_eos=True))
    served = complete(prompts)
    assert [choice.text for choice in served.choices] == [reply.text for reply in replies]
    assert served.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in replies)


def test_choices_go_by_prompt_and_then_by_seed(complete):
    texts = [choice.text for choice in complete([TEXT, "Hi"], n=2, temperature=2).choices]
    alone = [
        complete(p, seed=s, temperature=2).choices[0].text for p in (TEXT, "Hi") for s in (1, 2)
    ]
    assert texts == alone
    assert len(set(texts)) == 4


def test_choices_share_one_prefill(server, complete):
    before = server.metric("prefix_cache_hits_total")
    server.call("/v1/completions", {"prompt": tiny.tokens(200, 77), "n": 4, "max_tokens": 2})
    assert server.metric("prefix_cache_hits_total") - before >= 3 * 192


def test_echoed_logprobs_are_those_of_transformers_even_when_cached(complete, tiny_model):
    import torch

    tokens = tiny.tokens(70)
    logits = torch.tensor(oracle.logits(tiny_model("qwen2"), tokens))
    expected = logits[:, : tiny.TOKENS].log_softmax(-1).numpy()
    complete(tokens)
    table = (
        complete([tokens], echo=True, logprobs=1, max_tokens=1, temperature=0).choices[0].logprobs
    )
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    wanted = [*expected[np.arange(69), tokens[1:]], expected[-1].max()]
    np.testing.assert_allclose(table.token_logprobs[1:], wanted, atol=1e-3)
    peaks = [max(top.values()) for top in table.top_logprobs[1:]]
    np.testing.assert_allclose(peaks, expected.max(1), atol=1e-3)


def test_a_greedy_continuation_scores_exactly_as_its_top_token(complete, local):
    prompt = tiny.tokens(5)
    said = local.generate([prompt], SamplingParams(max_tokens=6, temperature=0))[0].token_ids
    table = complete(prompt + said, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    assert len(table.tokens) == 5 + len(said)
    assert table.token_logprobs[5:] == [max(top.values()) for top in table.top_logprobs[5:]]


def test_echoed_text_has_no_added_bos_and_offsets_find_its_tokens(server, complete):
    own = server.call("/tokenize", {"prompt": TEXT, "add_special_tokens": False}).json["tokens"]
    reply = complete(TEXT, echo=True, logprobs=0)
    text, table = reply.choices[0].text, reply.choices[0].logprobs
    assert text == TEXT + complete(TEXT).choices[0].text
    assert (len(table.tokens), reply.usage.prompt_tokens) == (len(own) + 8, len(own) + 1)
    for token, offset in zip(table.tokens[: len(own)], table.text_offset, strict=False):
        assert text.startswith(token, offset) or token.startswith("bytes:")
    assert "".join(t[6:] for t in table.tokens[: len(own)] if "bytes:" in t) == r"\xe2\x82\xac"


def test_min_tokens_holds_off_the_end(complete):
    fields = {"ignore_eos": False, "logit_bias": {tiny.MARKERS.eos: 100}}
    assert complete(TEXT, **fields).usage.completion_tokens == 1
    assert complete(TEXT, **fields, min_tokens=3).usage.completion_tokens == 4


def test_beams_give_what_python_gives(complete, local):
    reply = local.generate(TEXT, SamplingParams(max_tokens=8, num_beams=3, ignore_eos=True))[0]
    assert complete(TEXT, num_beams=3).choices[0].text == reply.text


@pytest.mark.parametrize("prompt", [[], [[]], [523], [-1], ["a", 1], [[1], "a"], 5, None])
def test_bad_prompts_are_refused(complete, prompt):
    with pytest.raises(openai.BadRequestError, match="prompt"):
        complete(prompt)


def test_a_prompt_beyond_the_context_gets_both_numbers(complete):
    with pytest.raises(openai.BadRequestError, match=r"2000 tokens.* 1024") as raised:
        complete([1] * 2000)
    assert raised.value.code == "context_length_exceeded"


def test_the_tokenizer_routes_round_trip(server, local):
    tokens = server.call("/tokenize", {"prompt": TEXT}).json
    assert tokens["tokens"][0] == tiny.MARKERS.bos
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["tokens"]), 1024)
    assert server.call("/detokenize", {"tokens": tokens["tokens"][1:]}).json == {"prompt": TEXT}
    chat = server.call("/tokenize", {"messages": [{"role": "user", "content": TEXT}]}).json
    assert chat["tokens"] == local.prompter.prompt(TEXT).tokens
    info = server.call("/tokenizer_info").json
    assert server.call("/tokenize", {"prompt": info["eos_token"]}).json["tokens"][1:] == [493]
    assert server.call("/tokenize", {}).status == 400
    assert server.call("/detokenize", {"tokens": [2**40]}).status == 400
