import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.chat.formats.registry import DEFAULT_FORMAT
from finback.chat.prompt import Phase
from finback.generation.split import ThoughtSplitter
from finback.generation.stops import StopMatcher


def split(pieces, phase):
    splitter = ThoughtSplitter(phase, DEFAULT_FORMAT)
    parts = [*map(splitter.feed, pieces), splitter.flush()]
    return tuple("".join(field) for field in zip(*parts, strict=True))


def cut_at(text, cuts):
    return [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])]


@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "answer"),
    [
        (Phase.OPENED, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Phase.START, "<think>\nHm.\n\nSo.\n</think>\n\nYes", "Hm.\n\nSo.", "Yes"),
        (Phase.START, "\n<think>\n\n</think>\n\nYes", "", "Yes"),
        (Phase.OPENED, "<think>\nHm.</think>Yes", "Hm.", "Yes"),
        (Phase.START, "Just an answer", "", "Just an answer"),
        (Phase.START, "<thing>", "", "<thing>"),
        (Phase.START, "<thi", "", "<thi"),
        (Phase.OPENED, "Still going", "Still going", ""),
        (Phase.OPENED, "Cut at\n</thi", "Cut at\n</thi", ""),
        (Phase.OPENED, "a</think>Use <think> and </think>.", "a", "Use <think> and </think>."),
        (Phase.OPENED, "a</think>\n \n    code\n", "a", "    code\n"),
        (Phase.THOUGHT, "\nmore</think>Yes", "\nmore", "Yes"),
        (Phase.CLOSED, "\n<think>", "", "<think>"),
        (Phase.ANSWER, "\n\nand on", "", "\n\nand on"),
    ],
)
def test_split(phase, text, reasoning, answer):
    assert split([text], phase) == split(text, phase) == (reasoning, answer)


fragments = st.sampled_from(["<think>", "</think>", "<", "</", "think", ">", "\n", " ", "a"])
cuts = st.lists(st.integers(0, 40), max_size=8)


@settings(max_examples=1000)
@given(st.lists(fragments, max_size=10).map("".join), cuts, st.sampled_from(Phase))
def test_every_grouping_splits_alike(text, cuts, phase):
    assert split(cut_at(text, cuts), phase) == split([text], phase) == split(text, phase)


@settings(max_examples=300)
@given(*[st.lists(fragments, max_size=6).map("".join)] * 2, cuts, st.booleans())
def test_nothing_is_lost_but_the_tags_and_the_blank_lines_at_them(thought, answer, cuts, opened):
    thought = "So" + thought.replace("</think>", "</ think>")
    text = f"{'' if opened else '<think>'}\n{thought}</think>{answer}."
    got = split(cut_at(text, cuts), Phase.OPENED if opened else Phase.START)
    assert got == (thought.rstrip("\n"), re.sub(r"\A\s*\n", "", answer) + ".")


@settings(max_examples=500)
@given(
    st.text("abc", max_size=30), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), cuts
)
def test_every_grouping_stops_where_single_characters_would(text, stops, cuts):
    ends = (text[:end] for end in range(len(text) + 1))
    hit = next((start for start in ends if start.endswith(tuple(stops))), None)
    wanted = text if hit is None else min((hit.removesuffix(stop) for stop in stops), key=len)
    matcher = StopMatcher(stops)
    assert "".join(map(matcher.feed, cut_at(text, cuts))) + matcher.flush() == wanted
    assert matcher.stopped == (hit or "").removeprefix(wanted)
