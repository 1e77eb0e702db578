"""Fits the n-gram drafter's network to the built-in corpus.

Run it when the corpus or a feature changes. Each reply is predicted from all the others, as a new
reply would be.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finback import LLM, _core
from finback.engine.speculation.ngram import NETWORK
from finback.loading.drafting import exchanges, kinds

CANDIDATES, FEATURES, HIDDEN = _core.NGRAM_NETWORK_SHAPE
_BATCH, _EPOCHS = 128, 6


def examples(model: str) -> tuple[np.ndarray, ...]:
    """Returns each corpus token's draft candidates, their features, and the token itself."""
    tokenizer = (llm := LLM(model, lazy=True)).tokenizer
    kind, untrained = (
        kinds(tokenizer, llm.config.vocab_size),
        np.zeros((FEATURES + 2) * HIDDEN + 1, np.float32),
    )
    questions, replies = (
        [np.array(tokens, np.int32) for tokens in tokenizer.encode_all(texts)]
        for texts in zip(*exchanges(tokenizer), strict=True)
    )
    tokens = np.concatenate(replies)
    candidates = np.empty((len(tokens), CANDIDATES), np.int32)
    features, row = np.zeros((*candidates.shape, FEATURES), np.float32), 0
    for index, question in enumerate(questions):
        others, proposer = _core.History(), _core.NgramProposer(untrained, len(question))
        others.extend(np.concatenate(replies[:index] + replies[index + 1 :]), kind)
        proposer.text.extend(question, kind)
        for _ in replies[index]:
            proposer.describe([others], candidates[row], features[row])
            proposer.text.extend(tokens[row : row + 1], kind)
            row += 1
    return candidates, features, tokens


def fit_network(candidates: np.ndarray, features: np.ndarray, tokens: np.ndarray, path: Path):
    """Fits a network to pick each token from its candidates, or none, and writes its weights."""
    hits = candidates == tokens[:, None]
    right = torch.from_numpy(np.where(hits.any(1), hits.argmax(1), candidates.shape[1]))
    absent, features = torch.from_numpy(candidates < 0), torch.from_numpy(features)
    torch.manual_seed(0)
    first, second = nn.Linear(features.shape[2], HIDDEN), nn.Linear(HIDDEN, 1)
    network = nn.Sequential(first, nn.ReLU(), second)
    optimizer, steps = torch.optim.AdamW(network.parameters()), _EPOCHS * len(right) // _BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for rows in torch.randint(len(right), (steps, _BATCH)):
        scores = network(features[rows])[..., 0].masked_fill(absent[rows], -1e9)
        optimizer.zero_grad()
        nn.functional.cross_entropy(nn.functional.pad(scores, (0, 1)), right[rows]).backward()
        optimizer.step()
        schedule.step()
    weights = [*first.weight.T, first.bias, *second.weight, second.bias]
    lines = (" ".join(f"{number:.3f}" for number in row.tolist()) + "\n" for row in weights)
    path.write_text("".join(lines), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="smollm3-3b", help="the model whose tokens are used")
    fit_network(*examples(parser.parse_args().tokenizer), NETWORK)


if __name__ == "__main__":
    main()
