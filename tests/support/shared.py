"""Outside data, which lies beside the repository. Tests that need it skip where it does not."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"


def path(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return DATA / name


def text(name):
    return path(name).read_text(encoding="utf-8")


def gsm8k(file="test.jsonl", rows=40):
    problems = map(json.loads, text(f"gsm8k/{file}").splitlines()[:rows])
    return "\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems)
