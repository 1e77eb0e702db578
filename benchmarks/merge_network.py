"""Fits the network that merges a draft head's tokens with the n-grams'. Run it when a feature
changes, on the folder of a `finback train-head --work-dir` run with the built-in prompts.

A head is trained on most of those replies, and the network on its guesses for the others.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.ngram_network import fit_network
from finback import LLM, _core
from finback.engine.speculation.head_tree import MERGE_NETWORK
from finback.engine.speculation.ngram import NETWORK, network
from finback.loading.drafting import corpus_for
from finback.training import train
from finback.training.examples import Examples
from finback.training.fitting import fit, training_dtype
from finback.training.network import Network
from finback.training.recording import Recording, request_for
from finback.training.store import saved_recordings

CANDIDATES, FEATURES, HIDDEN = _core.MERGE_NETWORK_SHAPE
_DEPTHS = [0, 0, 0, 1, 1, 2, 2, 3, 4]  # at which a token is guessed, about as often as in a tree
_CPU = torch.device("cpu")


def head_guesses(head: Network, examples: Examples, rows: torch.Tensor) -> list[list]:
    """Returns the head's likeliest tokens for each depth, and each row that it starts from."""
    states, output = examples.states[rows].float(), examples.output
    state, context, found = states[:, -1], states[:, :-1].flatten(1), []
    for depth in range(1 + max(_DEPTHS)):
        token = examples.embeddings[examples.embedding_rows[(rows + depth).clamp(max=rows[-1])]]
        with torch.no_grad(), torch.autocast("cpu", examples.states.dtype):
            state, context = head(state, token, context, lambda x: x, is_first=depth == 0)
            logits = head.logits(state, output, torch.arange(len(output)))
        logprobs, best = logits.log_softmax(1).topk(_core.HEAD_CANDIDATES)
        pairs = zip(best.tolist(), logprobs.tolist(), strict=True)
        found.append([list(zip(*pair, strict=True)) for pair in pairs])
    return found


def described(llm: LLM, head: Network, examples: Examples, replies: list[tuple[Recording, int]]):
    """Returns the candidates for the tokens of some replies, their features, and the tokens."""
    corpus, prompts = corpus_for(llm.tokenizer, llm.plan.vocabulary), train.split_prompts(None)[0]
    untrained = np.zeros((FEATURES + 2) * HIDDEN + 1, np.float32)
    merger, others = _core.HeadMerger(untrained, examples.tokens, corpus.kinds), _core.History()
    others.extend(corpus.tokens, corpus.kinds)
    rng, found = np.random.default_rng(0), []
    for reply, first_row in replies:
        request = request_for(llm, prompts[reply.index % len(prompts)], reply.index)
        tops = head_guesses(head, examples, first_row + torch.arange(len(reply.states)))
        proposer = _core.NgramProposer(network(NETWORK), request.prompt_length)
        proposer.text.extend(request.history(), corpus.kinds)
        for row, token in enumerate(reply.tokens[2:]):
            proposer.text.extend(reply.tokens[row + 1 : row + 2], corpus.kinds)
            for depth in {min(int(each), row) for each in rng.choice(_DEPTHS, 2)}:
                own = np.empty(CANDIDATES, np.int32), np.zeros((CANDIDATES, FEATURES), np.float32)
                noise = request.sampling.seed, request.sampling.temperature
                merger.describe(proposer, [others], tops[depth][row - depth], depth, *noise, *own)
                found.append((*own, token))
    return [np.stack(column) for column in zip(*found, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--minutes", type=float, default=10, help="for training the head")
    arguments = parser.parse_args()
    llm, replies = LLM(arguments.model, lazy=True), saved_recordings(arguments.work_dir)
    weights, dtype = llm.planned.stored_weights(), training_dtype(_CPU)
    examples = Examples(replies, llm.config, weights, llm.plan.vocabulary, dtype, _CPU)
    lengths = [len(reply.states) for reply in replies]
    is_held_out = np.array([reply.index % 10 == 3 for reply in replies])
    examples.starts = examples.starts[~np.repeat(is_held_out, lengths)[examples.starts]]
    head = Network(train.head_config(llm, examples), examples)
    for _ in fit(head, examples, 60 * arguments.minutes):
        pass
    firsts = np.cumsum([0, *lengths]).tolist()
    held_out = [(replies[i], firsts[i]) for i in np.flatnonzero(is_held_out)]
    fit_network(*described(llm, head, examples, held_out), MERGE_NETWORK)


if __name__ == "__main__":
    main()
