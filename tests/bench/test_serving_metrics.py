"""The definitions, worked out from recorded times."""

import asyncio
import math

import numpy as np
import pytest
import tokenizers

from finback.bench.endpoint import RequestError
from finback.bench.serving import metrics
from finback.bench.serving.bench import Run
from finback.bench.serving.client import Record
from finback.bench.serving.options import Load, Reporting
from finback.bench.serving.plot import Plot
from finback.bench.serving.vocabulary import LocalVocabulary
from finback.bench.serving.workload import arrival_times, make_jobs

RECORDS = [
    Record(10, [0.1, 0.2, 0.5], ["a", "b", "c"], output_tokens=5, cached_tokens=4),
    Record(20, [0.3, 1.1], ["", "d"], output_tokens=3),
    Record(30, [0.8], ["e"], output_tokens=1),
    Record(1000, [7.0, 9.0], ["f", "g"], output_tokens=99, error=RequestError("Broken.")),
]


def test_each_figure_follows_its_definition():
    reporting = Reporting(percentile_metrics="ttft,tpot,itl,e2el", metric_percentiles="25,99.5")
    figures = metrics.summarize(RECORDS, 2.0, reporting)
    assert figures.pop("failures") == {"Broken.": 1}
    wanted = {"duration": 2, "completed": 3, "failed": 1, "concurrency": 1.2}
    wanted |= {"total_input_tokens": 60, "total_output_tokens": 9, "total_cached_tokens": 4}
    wanted |= {"request_throughput": 1.5, "output_throughput": 4.5, "total_token_throughput": 34.5}
    spreads = {
        "ttft": (400, 300, math.sqrt(260000 / 3), 200, 795),  # of 100, 300 and 800
        "tpot": (250, 250, 150, 175, 398.5),  # of 400 / 4 and 800 / 2; one token has none
        "itl": (400, 300, math.sqrt(260000 / 3), 200, 795),  # by chunk: 100, 300 and 800
        "e2el": (800, 800, math.sqrt(60000), 650, 1097),  # of 500, 1100 and 800
    }
    for metric, values in spreads.items():
        names = (f"{name}_{metric}_ms" for name in ("mean", "median", "std", "p25", "p99.5"))
        wanted |= dict(zip(names, values, strict=True))
    assert figures == pytest.approx(wanted | {"request_goodput:": None})


def test_details_keep_each_request_in_its_place():
    assert metrics.details(RECORDS) == {
        "input_lens": [10, 20, 30, 1000],
        "output_lens": [5, 3, 1, 0],
        "ttfts": [0.1, 0.3, 0.8, 0],
        "itls": [pytest.approx([0.1, 0.3]), pytest.approx([0.8]), [], []],
        "generated_texts": ["abc", "d", "e", "fg"],
        "errors": ["", "", "", "Broken."],
    }


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        ("ttft:300", 2),
        ("ttft:299", 1),
        ("tpot:150", 2),
        ("e2el:900", 2),
        ("ttft:300 e2el:900", 1),
        ("ttft:99999", 3),
    ],
)
def test_a_good_request_meets_every_limit(limits, good):
    figures = metrics.summarize(RECORDS, 2.0, Reporting(goodput=limits.split()))
    assert figures["request_goodput:"] == good / 2


def test_a_run_with_no_success_has_no_latencies():
    figures = metrics.summarize(RECORDS[-1:], 1.0, Reporting())
    assert (figures["median_ttft_ms"], figures["output_throughput"]) == (None, 0)


def test_acceptance_is_this_runs_alone():
    before = {"total_draft_tokens": 100, "total_accepted_tokens": 90, "distribution": {"2": 50}}
    after = {"total_draft_tokens": 120, "total_accepted_tokens": 95}
    after["distribution"] = {"0": 5, "1": 5, "2": 50}
    assert metrics.acceptance(before, after) == {"accept_length": 1.5, "acceptance_rate": 0.25}
    assert metrics.acceptance(after, after) == {"accept_length": None, "acceptance_rate": None}


def test_the_plot_has_a_point_for_each_run(tmp_path):
    def run(concurrency, records):
        figures = metrics.summarize(records, 1.0, Reporting())
        return Run(figures | {"max_concurrency": concurrency, "model_id": "a/$m_$"}, records)

    plot = Plot(str(tmp_path / "new" / "load.png"))
    plot.draw([run(4, RECORDS), run(1, RECORDS[:1]), run(9, RECORDS[-1:])])
    points = [axes.lines[0].get_xydata() for axes in plot.figure.axes]
    wanted = [[[100, 5], [300, 9]], [[100, 5], [250, 9]], [[500, 5], [800, 9]]]
    assert np.allclose(points, wanted)
    assert [text.get_text() for text in plot.figure.axes[0].texts] == ["1", "4 (1 failed)"]
    assert plot.path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_between_arrivals_are_gamma_distributed(burstiness):
    load = Load(num_prompts=50_000, request_rate=8.0, burstiness=burstiness)
    gaps = np.diff(arrival_times(load, np.random.default_rng(0)))
    assert gaps.mean() == pytest.approx(1 / 8, rel=0.03)
    assert gaps.std() == pytest.approx(1 / 8 / math.sqrt(burstiness), rel=0.03)
    assert arrival_times(Load(num_prompts=3), np.random.default_rng(0)) == [0, 0, 0]


def jobs_and_lengths(folder, run=0, **options):
    jobs = asyncio.run(make_jobs(Load(**options), LocalVocabulary(str(folder)), run))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    lengths = [len(tokenizer.encode(job.prompt, add_special_tokens=False)) for job in jobs]
    assert [job.input_tokens for job in jobs] == lengths
    return jobs, lengths


def test_lengths_run_from_the_ratio_up_to_the_most(smollm):
    sizes = {"random_input_len": 21, "random_output_len": 10, "random_range_ratio": 0.8}
    jobs, lengths = jobs_and_lengths(smollm, num_prompts=200, **sizes)
    assert set(lengths) == {16, 17, 18, 19, 20, 21}
    assert {job.max_tokens for job in jobs} == {8, 9, 10}

    assert jobs_and_lengths(smollm, num_prompts=200, **sizes)[0] == jobs
    later, later_lengths = jobs_and_lengths(smollm, run=1, num_prompts=200, **sizes)
    assert later_lengths == lengths
    assert len({job.prompt for job in jobs + later}) > 395


def test_lengths_are_exact_among_tokens_that_are_parts_of_characters(tiny_model):
    _, lengths = jobs_and_lengths(tiny_model("qwen2"), num_prompts=300, random_input_len=50)
    assert set(lengths) == {50}


def test_a_prefix_is_added_to_the_length_and_a_template_is_part_of_it(smollm):
    jobs, lengths = jobs_and_lengths(
        smollm, num_prompts=9, random_input_len=8, random_prefix_len=30
    )
    assert (set(lengths), len({job.prompt[:60] for job in jobs})) == ({38}, 1)

    jobs, lengths = jobs_and_lengths(
        smollm, num_prompts=9, random_input_len=64, use_chat_template=True
    )
    assert all(job.prompt.endswith("<|im_start|>assistant\n") for job in jobs)
    assert all(abs(length - 64) <= 1 for length in lengths)  # a seam may merge two tokens
