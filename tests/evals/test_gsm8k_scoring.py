"""Prompts and marks, beside lm_eval's own parts."""

import json
import re
from pathlib import Path

import lm_eval
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lm_eval.api.metrics import exact_match_hf_evaluate, mean_stderr
from lm_eval.api.samplers import ContextSampler
from lm_eval.filters.extraction import RegexFilter
from support import shared

from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import STOPS, set_exam
from finback.evals.gsm8k.scoring import Score, mark_chat, mark_completion

TASK = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_bytes())
PIECES = ["#### ", "####", "18", "1", "8", "000", ",", ".", "$", "-", " ", "\n", "so ", "\uff18"]


def their_marks(reply, solution):
    [metric] = TASK["metric_list"]
    for stage in TASK["filter_list"]:
        rule = {key: value for key, value in stage["filter"][0].items() if key != "function"}
        [found] = RegexFilter(**rule).apply([[reply]], [{}])
        ignored = {key: value for key, value in metric.items() if "ignore" in key}
        yield exact_match_hf_evaluate(found, [solution], **ignored)["exact_match"] == 1


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(PIECES), max_size=7).map("".join),
    st.sampled_from(["18", "-18", "1,000", "8", "1.8", "18,000"]),
)
@example("#### 18.00", "18")
@example("#### 18.", "18")
@example("#### 18..", "18")
@example("#### $18", "18")
@example("#### 18\n#### 8", "18")
@example("It is $1,000. Done.", "1,000")
@example("18, so...", "18")
@example("26-18", "-18")
def test_completions_are_marked_as_lm_eval_marks_them(reply, number):
    solution = f"First 3, then $4.\n#### {number}"
    assert mark_completion(reply, solution) == tuple(their_marks(reply, solution))


def test_the_stops_and_the_standard_error_are_lm_evals():
    assert TASK["generation_kwargs"]["until"] == STOPS
    marks = [True, False, False, True, False, False, False]
    assert Score.of(marks) == Score(2, 2 / 7, pytest.approx(mean_stderr(marks)))
    assert Score.of([True]) == Score(1, 1.0, None)


@pytest.mark.parametrize("rows", [range(30), [0, 1, 2, 3, 4, 5, 0, 0, 0]], ids=["plain", "repeats"])
def test_examples_from_the_file_itself_are_lm_evals_and_never_the_question(tmp_path, rows):
    lines = shared.text("gsm8k/test.jsonl").splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_text("".join(lines[row] for row in rows), encoding="utf-8")
    exam = set_exam(EvalOptions(data=str(tmp_path / "a.jsonl")))
    docs = [json.loads(lines[row]) for row in rows]
    sampler = ContextSampler(docs, rnd=1234)
    for doc, prompt in zip(docs, exam.prompts, strict=True):
        wanted = [each["question"] for each in (*sampler.sample(5, eval_doc=doc), doc)]
        assert re.findall("^Question: (.*)", prompt, re.MULTILINE) == wanted
        assert prompt.count(doc["question"]) == 1


@pytest.mark.parametrize(
    ("answer", "number", "strict", "flexible"),
    [
        (r"So \( \boxed{18} \) in 2 days.", "18", True, True),
        (r"\boxed{17}, no: \boxed{18}", "18", True, True),
        (r"\boxed{17}, that is not 18", "18", False, False),
        (r"\boxed{\$70{,}000}", "70,000", True, True),
        (r"\boxed{\$\,70,\!000.00}", "70000", True, True),
        (r"\boxed{18 \text{ cm}^2}", "18", True, True),
        (r"\boxed{\textbf{25\%}}", "25", True, True),
        (r"\boxed{x = 9 \cdot 2 = 18}", "18", True, True),
        (r"\boxed{-\$3}", "-3", True, True),
        (r"\boxed{-3}", "3", False, False),
        (r"\boxed{\dfrac{1}{2}}", "2", False, False),
        (r"\boxed{2^2}", "2", False, False),
        (r"\boxed{1.8}", "18", False, False),
        ("#### 18\nThat took 3 steps.", "18", True, True),
        ("She makes **$18.00**.", "18", False, True),
        ("18, or else 19.", "18", False, False),
        (r"\boxed{18\pi}", "18", False, False),
        (r"\boxed{\sqrt{18}}", "18", False, False),
        (r"\boxed{18 \text{ million}}", "18", False, False),
        (r"\boxed{\frac{36}{2}}", "18", True, True),
        ("#### 1. Setup\nThe answer is **18**.", "1", False, False),
        ("#### 1. Setup\nThe answer is **18**.", "18", False, True),
        ("It is 3/4.", "4", False, False),
        ("", "0", False, False),
    ],
)
def test_a_chats_answer_is_its_box_or_else_its_last_number(answer, number, strict, flexible):
    assert mark_chat(answer, f"Some work.\n#### {number}") == (strict, flexible)
