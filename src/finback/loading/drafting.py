"""Tokenizes the built-in corpus from which n-gram speculative decoding drafts.

reasoning.txt is model-written: SmolLM3-3B wrote two thirds of it. Its facts are not checked, and
need not be, since a draft counts only where the model agrees.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from finback.chat.formats.registry import chat_format_of
from finback.engine.speculation.ngram import Corpus
from finback.files.text import read_text
from finback.runners.base import Ints
from finback.tokenizer.tokenizer import Tokenizer

CORPUS = Path(__file__).with_name("reasoning.txt")

_NUMBERS = [f"{n:0{digits}}" for digits in (1, 2, 3) for n in range(10**digits)]


def exchanges(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Yields each question of the corpus, and its reply with this model's think tags."""
    marks = chat_format_of(tokenizer)
    end = tokenizer.special_tokens.get("eos_token", "")
    for entry in read_text(CORPUS).split("@@ question\n")[1:]:
        question, _, reply = entry.strip().partition("\n@@ thought\n")
        thought, ends, answer = reply.partition("\n@@ answer\n")
        whole = marks.closed_thought(thought) + answer + end
        yield question, whole if ends else f"{marks.think}\n{thought}"


def kinds(tokenizer: Tokenizer, vocabulary: int) -> Ints:
    """Maps every number token to one id, so that n-grams match across different figures."""
    numbers = [token for token in tokenizer.ids_of(_NUMBERS) if token < vocabulary]
    found = np.arange(max(numbers, default=-1) + 1, dtype=np.int32)
    found[numbers] = min(numbers, default=0)
    return found


def corpus_for(tokenizer: Tokenizer, vocabulary: int) -> Corpus:
    replies = tokenizer.encode_all([reply for _, reply in exchanges(tokenizer)])
    tokens = np.concatenate(replies)
    return Corpus(tokens[tokens < vocabulary].astype(np.int32), kinds(tokenizer, vocabulary))
