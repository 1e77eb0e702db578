"""Fits the n-gram drafter's network to the built-in corpus.

Run it when the corpus or a feature changes. Each reply is predicted from all the others, as a new
reply would be.
"""

import argparse

import numpy as np
import torch
from torch import nn

from finback import LLM, _core
from finback.engine.speculation.ngram import NETWORK
from finback.loading.drafting import exchanges, kinds

CANDIDATES, FEATURES, HIDDEN = _core.NGRAM_NETWORK_SHAPE
_BATCH, _EPOCHS = 128, 6


def examples(model: str) -> tuple[torch.Tensor, ...]:
    """Returns each corpus token's draft candidates, their features, and which was right, if any."""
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
    hits = candidates == tokens[:, None]
    right = np.where(hits.any(1), hits.argmax(1), CANDIDATES)
    return tuple(map(torch.from_numpy, (candidates, features, right)))


def fit(candidates: torch.Tensor, features: torch.Tensor, right: torch.Tensor) -> nn.Sequential:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
    optimizer, steps = torch.optim.AdamW(network.parameters()), _EPOCHS * len(right) // _BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for rows in torch.randint(len(right), (steps, _BATCH)):
        scores = network(features[rows])[..., 0].masked_fill(candidates[rows] < 0, -1e9)
        optimizer.zero_grad()
        nn.functional.cross_entropy(nn.functional.pad(scores, (0, 1)), right[rows]).backward()
        optimizer.step()
        schedule.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="smollm3-3b", help="the model whose tokens are used")
    first, _, second = fit(*examples(parser.parse_args().tokenizer))
    rows = [*first.weight.T, first.bias, *second.weight, second.bias]
    lines = (" ".join(f"{number:.3f}" for number in row.tolist()) + "\n" for row in rows)
    NETWORK.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
