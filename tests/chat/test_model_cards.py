"""Published chat templates, with thinking on and off, beside transformers."""

import pytest
import tokenizers
from support import chat_formats, shared
from support.chats import ANSWER, NEXT, QUESTION, SYSTEM

from finback import SamplingParams
from finback.chat.formats.base import Phase
from finback.chat.prompt import PromptBuilder
from finback.formats.base import TokenizerConfig, TokenizerFiles
from finback.generation.sampling import default_sampling
from finback.tokenizer.tokenizer import Tokenizer

# By the start of a card's name: its family's markers.
MARKERS = {"DeepSeek": "deepseek", "GLM": "glm", "Kimi": "kimi-thinking", "Phi-3": "phi3"}
MARKERS |= {"Phi-4-mini": "phi4-mini", "phi-4": "phi4", "Qwen": "qwen", "gpt-oss": "harmony"}
CARDS = [
    *(f"DeepSeek-R1{end}" for end in ("", "-0528", "-0528-Qwen3-8B")),
    *(f"DeepSeek-R1-Distill-{end}" for end in ("Llama-8B", "Qwen-1.5B", "Qwen-7B")),
    *("DeepSeek-V3.1", "GLM-4.7-Flash", "Kimi-K2.5", "gpt-oss-20b"),
    *("Phi-3-mini-4k-instruct", "Phi-4-mini-instruct", "Phi-4-mini-reasoning", "phi-4"),
    *(f"Qwen3-30B-A3B{end}" for end in ("", "-Instruct-2507", "-Thinking-2507")),
    *("Qwen3-Next-80B-A3B-Instruct", "Qwen3-Next-80B-A3B-Thinking"),
    *("Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-27B", "Qwen3.8-27B"),
]
NEVER_THINK = ("Instruct", "instruct", "phi-4")
# Their templates have no switch, so only closing the thought for them turns it off.
ALWAYS_THINK = ("-R1", "Thinking", "reasoning", "gpt-oss")


def pair(card):
    from transformers import PreTrainedTokenizerFast

    source = shared.chat_template(card)
    family = next(family for start, family in MARKERS.items() if card.startswith(start))
    markers, inner = chat_formats.MARKERS[family].split(), tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([""], vocab_size=256, show_progress=False)
    inner.add_special_tokens(markers)
    files = TokenizerFiles(inner.to_str, card, TokenizerConfig(eos_token=markers[0]), None)
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=markers[0], chat_template=source
    )
    return PromptBuilder(Tokenizer(files), source), oracle


@pytest.mark.parametrize("chat", [[QUESTION], [SYSTEM, QUESTION, ANSWER, NEXT]])
@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("card", CARDS)
def test_prompts_equal_transformers(card, think, chat):
    prompter, oracle = pair(card)
    prompt = prompter.prompt(chat, SamplingParams(think="show" if think else "off"))
    switches = {"enable_thinking": think, "thinking": think}
    theirs = oracle.apply_chat_template(chat, add_generation_prompt=True, **switches)["input_ids"]
    if think or not any(word in card for word in ALWAYS_THINK):
        assert prompt.tokens == theirs
    else:
        assert prompt.tokens[: len(theirs)] == theirs and prompt.phase is Phase.CLOSED
        added = prompter.tokenizer.decode(prompt.tokens[len(theirs) :])
        assert prompter.format.closed_thought("").endswith(added)


@pytest.mark.parametrize("card", CARDS)
def test_no_thinking_model_is_greedy_and_no_other_is_made_to_think(card):
    prompter, _ = pair(card)
    if any(word in card for word in NEVER_THINK):
        assert not prompter.prompt("Hi", SamplingParams(json_schema={})).may_think
        return
    for files in ({}, {"temperature": 0}, {"do_sample": False, "temperature": 1.0, "top_k": 1}):
        chosen = default_sampling(prompter, SamplingParams(**files))
        assert chosen.temperature >= 0.6 and chosen.top_k != 1 and chosen.do_sample is None
    assert default_sampling(prompter, SamplingParams(temperature=0.3)).temperature == 0.3
