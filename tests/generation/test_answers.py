"""Which replies count as one vote."""

from itertools import combinations

import pytest

from finback import SamplingParams
from finback.generation.answers import final_answer

# The replies of a group agree with one another, and with no others.
GROUPS = {
    "18": [
        "#### 1. Setup\nAdd them.\n\n#### 2. Result\nThe answer is **18**.",
        "So 9 * 2 = 18.\n#### 18",
        r"\boxed{\$18.00}",
        r"\boxed{x = \frac{36}{2}}",
        "18",
    ],
    "1200.5": [r"First \boxed{3}, but really $\boxed{x = 1{,}200.50 \text{ dollars}}$. See 7."],
    "0.5": [r"\boxed{0.5}", r"\boxed{\frac12}", r"\boxed{\dfrac{1}{ 2}}", "Answer: 2/4"],
    "-0.5": [r"\boxed{-\frac{1}{2}}"],
    "0.75": ["The answer is 3/4."],
    "0.25": ["The answer is 1/4."],
    "1/3": [r"\boxed{\frac13}"],
    "0.333": [r"\boxed{0.333}"],
    r"18\pi": [r"\boxed{18\pi}", r"\boxed{18 \pi}"],
    "18 million": [r"\boxed{18 \text{ million}}"],
    "18 km": [r"\boxed{18\text{ km}}", "The answer is 18 km."],
    "18 %": [r"\boxed{18\%}"],
    r"\sqrt{18}": [r"\boxed{\sqrt{18}}"],
    "x<=18": [r"\boxed{x <= 18}"],
    "x=1,y=18": [r"\boxed{x = 1, y = 18}"],
    "2,18": [r"$\boxed{2}$ and $\boxed{18}$", r"\boxed{2, 18}"],
    "B": [r"\boxed{\text{B}}"],
    "no": ["**No**, since 221 = 13 * 17.", "No.", r"\boxed{\text{No}}"],
    "paris": ["Of the 3, the answer is **Paris**."],
    "221 is prime": ["221 is prime", "  221 is  prime. "],
    "221 is not prime": ["221 is not prime"],
    "no, it is 5": ["No, it is 5."],
    "not 18": ["The answer is not 18."],
}


@pytest.mark.parametrize("final", GROUPS)
def test_what_an_answer_comes_down_to(final):
    assert {final_answer(reply) for reply in GROUPS[final]} == {final}


def test_fractions_agree_only_if_they_are_equal():
    fractions = [(a, b) for a in range(1, 8) for b in range(1, 8)]
    for (a, b), (c, d) in combinations(fractions, 2):
        one, other = final_answer(f"{a}/{b}"), final_answer(rf"\boxed{{\frac{{{c}}}{{{d}}}}}")
        assert (one == other) == (a * d == b * c)


def test_voters_are_asked_once_for_a_box(llm):
    for question in ("Why?", r"Put it in \boxed{}."):
        tokens = llm.prompter.prompt(question, SamplingParams(votes=3)).tokens
        assert llm.tokenizer.decode(tokens).count(r"\boxed{}") == 1
