"""The tables of docs/features.md: each cell works, or is refused with the message that it names."""

import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from support import oracle
from support.families import TOKENS
from support.workout import QUESTION, SCHEMA, TOOLS, workout

from finback import LLM, InputError, SamplingParams

FEATURES = {
    "Plain": {},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "gptq": {"quantizer": "gptq", "calibration_tokens": 512},
    "ngram": {"method": "ngram"},
    "draft": {"method": "draft"},  # for itself: right until a grammar or a penalty steps in
    "mtp": {"method": "mtp"},
    "-dp": {"data_parallel_size": 2},
    "-tp": {"tensor_parallel_size": 2},
    "Own requests": {
        "tensor_parallel_size": 2,
        "enable_dp_attention": True,
        "enable_expert_parallel": True,
    },
}
ROUNDS_ANEW = ("FP8 cache", "gptq")
REQUESTS = {"num_beams": 2, "json_schema": SCHEMA, "regex": "a", "choice": ["a"], "tools": TOOLS}
REQUESTS |= {"think_budget": 9, "think_seconds": 9, "temperature": 1, "votes": 2}
REQUESTS |= {"logprobs": 1, "prompt_logprobs": 1}
# Of the median KL divergence. Unrelated logits give about 1.
BOUNDS = {"int4": 0.2, "int8": 0.004, "bf16": 1e-3, "fp16": 2e-5, "fp32": 1e-8}


def tables():
    """Each as rows, by its columns' headings."""
    text = (Path(__file__).parents[1] / "docs/features.md").read_text(encoding="utf-8")
    for block in re.findall(r"(?:^\|.*\n)+", text.replace("`", ""), re.MULTILINE):
        head, _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()
        )
        yield [dict(zip(head, row, strict=True)) for row in rows]


_, GRID, _, _pairs, _refusals = tables()
PAIRS = {
    (row["This"], other): row["Refusal"]
    for row in _pairs
    for other in row["With any of these"].split(", ")
}
MESSAGES = {row[""]: re.escape(row["The message says"]) for row in _refusals}


def cells():
    """A cell's mark and column, with the cases that its row stands for. The first is its turn's."""
    for number, row in enumerate(GRID):
        models, runners = row["Model"].split(", "), row["--runner"].split(", ")
        listed = BOUNDS if row["-p"] == "any" else row["-p"].split(", ")
        for column, feature in enumerate(list(row)[3:]):
            precisions = [each for each in listed if (feature, each) not in PAIRS] or listed
            turn = number + column
            first = models[turn % len(models)], runners[0], precisions[turn % len(precisions)]
            cases = sorted(product(models, runners, precisions), key=lambda case: case != first)
            yield row[feature], feature, cases


def pytest_generate_tests(metafunc):
    if metafunc.function is test_a_tick_works:
        taken = slice(None if metafunc.config.getoption("--every-case") else 1)
        metafunc.parametrize(
            ("model", "runner", "precision", "feature"),
            [
                pytest.param(*case, feature, marks=[pytest.mark.slow] * is_slow(case[1], feature))
                for mark, feature, cases in cells()
                for case in cases[taken]
                if mark == "✓"
            ],
        )


def is_slow(runner, feature):
    spawns = any("parallel" in option for option in FEATURES[feature])
    return spawns or (runner == "torch" and feature in ROUNDS_ANEW)


@pytest.fixture(scope="module")
def opened(family):
    def open_lazily(model, runner, precision, *features):
        folder = family(model)[0]
        options = {"runner": runner, "precision": precision}
        options |= {"device": "cpu", "threads": 1, "method": "none", "max_model_len": 1024}
        for feature in features:
            options |= FEATURES[feature]
        draft = folder if "draft" in features else None
        return LLM(folder, lazy=True, draft_model=draft, **options)

    return open_lazily


@pytest.fixture(scope="module")
def outcome(opened):
    @cache
    def logits_and_replies(*case):
        with opened(*case) as llm:
            return llm.logits(TOKENS), workout(llm)

    return logits_and_replies


def bound(model, runner, precision, feature):
    """That of the coarsest rounding which the oracle has not had too."""
    if (model, precision) == ("ONNX", "int4"):
        precision = "fp32"  # its codes are kept
    rounds_activations = model == "ONNX" or (model.endswith("MXFP4") and runner == "native")
    return max(
        BOUNDS[precision],
        BOUNDS["int8"] * rounds_activations,
        0.03 * (feature == "FP8 cache"),
    )


def test_a_tick_works(family, outcome, eager_drafts, model, runner, precision, feature):
    case = model, runner, precision
    logits, replies = outcome(*case, feature)
    assert oracle.median_kl(family(model)[1], logits) < bound(*case, feature)
    if feature == "Plain":
        return
    plain_logits, plain = outcome(*case, "Plain")
    if feature in ROUNDS_ANEW:
        assert (logits != plain_logits).any()
        return
    for name, reply in replies.items():
        assert reply.token_ids == plain[name].token_ids, name
    if "method" in FEATURES[feature]:
        assert replies["schema" if feature != "ngram" else "stopped"].timings.drafted_tokens


@pytest.mark.slow
def test_ranks_share_one_calibration_of_the_whole_model(outcome):
    alone, split = (outcome("Qwen3", "torch", "int4", "gptq", *more)[0] for more in ([], ["-tp"]))
    assert oracle.median_kl(alone, split) < 1e-6


@pytest.mark.parametrize(
    ("mark", "feature", "cases"),
    [
        pytest.param(*cell, id="-".join((*cell[2][0], cell[1])))
        for cell in cells()
        if cell[0] != "✓"
    ],
)
def test_any_other_cell_is_refused_before_any_work(opened, home, mark, feature, cases):
    for case in cases:
        with pytest.raises(InputError, match=MESSAGES[mark] if mark else None):
            opened(*case, feature)
    assert not home.exists()


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_pair_is_refused_before_any_work(opened, home, pair):
    with pytest.raises(InputError, match=MESSAGES[PAIRS[pair]]):
        precision = pair[1] if pair[1] in BOUNDS else "int4"
        llm = opened("Qwen2", "torch", precision, *(name for name in pair if name in FEATURES))
        llm.chat(QUESTION, SamplingParams(**{name: REQUESTS[name] for name in pair}))
    assert not home.exists()


def test_the_page_has_every_feature_and_no_spare_refusal():
    assert list(GRID[0])[3:] == list(FEATURES)
    used = {mark for mark, _, _ in cells()} | set(PAIRS.values())
    assert used - {"✓", ""} == set(MESSAGES)
