"""What the n-gram drafter guesses, and what it remembers."""

import json
import random

import numpy as np
from support import shared

from benchmarks import drafting_prompts, thought
from finback import LLM, SamplingParams
from finback.engine.request import DraftTree, Request
from finback.engine.speculation import ngram
from finback.engine.speculation.ngram import Corpus, NgramDrafter
from finback.loading import drafting
from finback.runners.base import NO_INTS, Sampling


def request(tokens, salt=""):
    return Request(tokens, Sampling(), max_tokens=50, salt=salt)


def paths(drafter, asked, most=4, floor=0.0):
    drafts = drafter.propose(asked, [floor] * most)
    assert [d.probability for d in drafts] == sorted((d.probability for d in drafts), reverse=True)
    tree = DraftTree([d.token for d in drafts], [d.parent for d in drafts])
    return [tree.path(index) for index in range(len(tree))]


def finish(drafter, reply, salt=""):
    done = request([1], salt)
    done.tokens.extend(reply)
    done.finished = True
    drafter.forget(done)


def test_it_follows_a_copy_past_a_changed_word():
    drafter, asked = NgramDrafter(), request([*range(10, 30), 99, 98])
    assert paths(drafter, asked) == []
    asked.tokens.extend(range(10, 16))
    assert paths(drafter, asked)[-1] == [16, 17, 18, 19]
    asked.tokens.append(77)
    assert paths(drafter, asked)[0] == [17]


def test_it_branches_where_a_text_has_gone_two_ways_if_the_runner_can():
    asked = request([1, 2, 3, 4, 5, 9, 1, 2, 3, 6, 7, 8, 1, 2, 3])
    tree, chain = (paths(NgramDrafter(branches=each), asked, 12) for each in (True, False))
    assert [4] in tree and [6] in tree and len(tree) == len({*map(tuple, tree)})
    assert list(map(len, chain)) == list(range(1, 13))


def test_a_number_matches_any_other():
    kinds = np.array([0] * 10, np.int32)
    corpus = np.array([20, 3, 21, 4, 22, 23, 24], np.int32)
    asked = request([20, 7, 21, 8])
    assert paths(NgramDrafter(Corpus(corpus, kinds)), asked, 1) == [[22]]
    assert paths(NgramDrafter(Corpus(corpus, NO_INTS)), request([7, 8]), 1) == []


def test_replies_are_remembered_for_their_own_salt_alone():
    drafter, forgetful = NgramDrafter(), NgramDrafter(learns=False)
    for each in (drafter, forgetful):
        finish(each, range(50, 70), "a")
    assert paths(drafter, request([50, 51, 52], "a"))[-1] == [53, 54, 55, 56]
    assert paths(drafter, request([50, 51, 52], "b")) == []
    assert paths(forgetful, request([50, 51, 52], "a")) == []


def test_the_oldest_replies_and_salts_are_forgotten(monkeypatch):
    monkeypatch.setattr(ngram, "_GENERATION", 50)
    drafter = NgramDrafter()
    for first in range(100, 600, 100):
        finish(drafter, range(first, first + 40))
    known = [bool(paths(drafter, request([first, first + 1]))) for first in range(100, 600, 100)]
    assert known == [False, False, False, True, True]
    for salt in range(ngram._SALTS):
        finish(drafter, [5], str(salt))
    assert paths(drafter, request([500, 501])) == []


def test_a_text_that_defies_its_guesses_soon_gets_few():
    noise, asked, counts = random.Random(0), request([*range(10, 40)] * 3), []
    drafter = NgramDrafter(branches=True)
    for _ in range(200):
        counts.append(len(guesses := paths(drafter, asked, 7, floor=0.25)))
        asked.tokens.append(noise.choice([t for t in range(10, 40) if [t] not in guesses]))
    assert counts[0] == 7 and sum(counts[50:]) < 15


def test_the_corpus_is_small_and_shares_no_question_with_a_benchmark(whole_corpus):
    def runs(text):
        words = text.lower().split()
        return {" ".join(words[i : i + 9]) for i in range(max(1, len(words) - 8))}

    assert whole_corpus.stat().st_size < 2_000_000
    own = runs(whole_corpus.read_text(encoding="utf-8"))
    asked = [question for _, question in thought.QUESTIONS] + drafting_prompts.FREE_WRITING
    asked += [json.loads(line)["question"] for line in shared.text("gsm8k/test.jsonl").splitlines()]
    assert not [question for question in asked if runs(question) & own]


def test_the_corpus_helps_a_real_model_from_its_first_reply(
    smollm, whole_corpus, monkeypatch, eager_drafts
):
    def accepted(corpus):
        monkeypatch.setattr(drafting, "CORPUS", corpus)
        with LLM(smollm, num_speculative_tokens=3) as llm:
            reply = llm.chat("How do I keep a plant alive?", SamplingParams(seed=0, max_tokens=80))
        return reply.timings.accepted_tokens, reply.token_ids

    (few, text), (many, same) = accepted(drafting.CORPUS), accepted(whole_corpus)
    assert text == same and many > few + 3
