"""N-gram drafting, which needs no model: it proposes what followed the same tokens before.

It searches the request's own tokens, a built-in corpus, and earlier replies with the same cache
salt. native/ngram_proposer.h scores the candidates, and native/draft_search.h grows the tree.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from finback import _core
from finback.engine.request import ROOT, Request
from finback.engine.speculation.base import Drafter, DraftToken
from finback.quant.encoding import Floats
from finback.runners.base import NO_INTS, Ints

NETWORK = Path(__file__).with_name("network.txt")  # from benchmarks/ngram_network.py

_SALTS = 16  # cache salts whose replies are remembered
_GENERATION = 60_000  # tokens of replies; a salt keeps its current generation and the last
_DECAY = 0.97  # of older evidence about how well the network predicts a text
_PRIOR_WEIGHT = 3.0  # in tokens that were predicted as well as expected


@dataclass(frozen=True)
class Corpus:
    tokens: Ints
    kinds: Ints  # for each token, the one that stands for its class: all numbers share one


NO_CORPUS = Corpus(NO_INTS, NO_INTS)


@cache
def network(path: Path) -> Floats:
    return np.array(path.read_text(encoding="utf-8").split(), np.float32)


class NgramDrafter(Drafter):
    def __init__(
        self, corpus: Corpus = NO_CORPUS, *, branches: bool = False, learns: bool = True
    ) -> None:
        self._kinds, self._branches, self._learns = corpus.kinds, branches, learns
        self._corpus = _core.History()
        self._corpus.extend(corpus.tokens, corpus.kinds)
        self._texts: dict[Request, _Text] = {}
        self._replies: OrderedDict[str, list[_core.History]] = OrderedDict()  # the newest first

    def propose(self, request: Request, break_even: Sequence[float]) -> list[DraftToken]:
        return self.drafts(request, self.search(request, break_even)) if break_even else []

    def search(self, request: Request, break_even: Sequence[float]) -> _core.DraftSearch:
        """Starts the search for a request's drafts, with the tree that n-grams alone give."""
        if (text := self._texts.get(request)) is None:
            text = self._texts[request] = _Text(request.prompt_length)
        text.extend(np.asarray(request.tokens[len(text.proposer.text) :]), self._kinds)
        others = [*self._replies.get(request.salt, ()), self._corpus]
        return _core.DraftSearch(text.proposer, others, break_even, text.trust, self._branches)

    def drafts(self, request: Request, search: _core.DraftSearch) -> list[DraftToken]:
        """Ends a search, and notes its guesses so that they can be compared with what follows."""
        text, drafts = self._texts[request], search.drafts()
        text.guesses = {token: p / text.trust for p, token, parent in drafts if parent == ROOT}
        return [DraftToken(*draft) for draft in drafts]

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)
        if self._learns and request.finished:
            self._learn(request.salt, np.asarray(request.tokens[request.prompt_length :]))

    def _learn(self, salt: str, reply: Ints) -> None:
        generations, reply = self._replies.pop(salt, []), reply[-_GENERATION:]
        if not generations or len(generations[0]) + len(reply) > _GENERATION:
            generations = [_core.History(), *generations[:1]]
        generations[0].extend(reply, self._kinds)
        self._replies[salt] = generations
        if len(self._replies) > _SALTS:
            self._replies.popitem(last=False)


class _Text:
    """One request's n-gram proposer, with a record of how often its guesses were right.

    If the text is unlike the corpus, or sampled at a high temperature, drafts are right less often
    than the network expects. Its probabilities are then lowered to match.
    """

    def __init__(self, prompt_length: int) -> None:
        self.proposer = _core.NgramProposer(network(NETWORK), prompt_length)
        self.guesses: dict[int, float] = {}  # for the next token, with the network's probabilities
        self._right = self._expected = 0.0

    def extend(self, tokens: Ints, kinds: Ints) -> None:
        if len(tokens):
            self._right = self._right * _DECAY + (tokens[0] in self.guesses)
            self._expected = self._expected * _DECAY + sum(self.guesses.values())
            self.proposer.text.extend(tokens, kinds)

    @property
    def trust(self) -> float:
        return min(1, (self._right + _PRIOR_WEIGHT) / (self._expected + _PRIOR_WEIGHT))
