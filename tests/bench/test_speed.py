import json

import pytest
from support.shell import finback


def test_bench_speed_reports_each_row_that_was_asked_for(llm, tiny_model):
    flags = ["--prefill", 40, "--depth", 0, "--depth", 100, "--streams", 3, "--tokens", 4, "--json"]
    report = json.loads(finback("bench", "speed", tiny_model("qwen2"), *flags).stdout)
    rows = {row["work"]: row for row in report["rows"]}
    assert [*rows] == ["prefill 40", "decode at depth 0", "decode at depth 100", "3 streams, total"]
    assert all(0 < row["least"] <= row["median"] <= row["most"] for row in rows.values())
    deep, read = rows["decode at depth 100"], llm.plan.size.read_per_token(102)
    assert deep["bandwidth_share"] == pytest.approx(deep["median"] * read / report["bandwidth"])


def test_a_depth_past_the_context_is_refused(tiny_model):
    done = finback("bench", "speed", tiny_model("qwen2"), "--depth", 2000, status=2)
    assert "the model has 1024" in done.stderr
