"""Plans for machines that are only named or described."""

import json

import pytest
from support.shell import finback

from finback import InputError
from finback.bench.estimate import estimate
from finback.bench.sheets import SHEETS, sheet_for
from finback.options import LoadOptions


def plan(model, *hardware, **options):
    return estimate(model, LoadOptions(**options), sheet_for(*hardware), [1], 0)


@pytest.mark.parametrize("key", [key for key, sheet in SHEETS.items() if sheet.gigabytes])
def test_each_is_known_by_the_name_that_is_printed(key):
    assert sheet_for(SHEETS[key].name, None, None) == SHEETS[key]


def test_names_as_people_write_them():
    names = ["NVIDIA GeForce RTX 4090", "4090", "m4-max", "Strix Halo", "AMD Radeon RX 7900 XTX"]
    assert [sheet_for(n, None, None).bandwidth for n in names] == [1008, 1008, 546, 256, 960]


def test_a_mac_is_planned_as_a_cpu_and_amds_machine_either_way():
    assert plan("r1-32b", "m4 pro", 48, None).precision.startswith("int4")
    assert not plan("r1-32b", "m4", 16, None).fits
    assert plan("r1-32b", "strix-halo", None, None).precision == "bf16"
    assert plan("r1-32b", "strix-halo", None, None, device="cpu").precision.startswith("int4")


def test_numbers_describe_any_card():
    flags = "--hardware", "gpu", "--memory", 24, "--bandwidth", 1008, "--streams", 1, "--depth", 0
    described = json.loads(finback("plan", "r1-7b", *flags, "--json").stdout)
    named = plan("r1-7b", "rtx4090", None, None)
    assert described["context_tokens"] == named.context_tokens
    assert described["estimates"][0]["tokens_per_second"] == 1008e9 / named.read_per_token


@pytest.mark.parametrize(
    ("hardware", "options", "message"),
    [
        (("gpu", 24, None), {}, "--bandwidth in GB/s"),
        (("h100", 0, None), {}, "above 0"),
        (("h100", 24e9, None), {}, "below a million"),
        (("cpu", float("nan"), 50), {}, "above 0"),
        ((None, 24, 1000), {}, "--hardware gpu, cpu"),
        (("m4", None, None), {"device": "cuda"}, "Apple M4 with -e cuda"),
        (("h100", None, None), {"device": "cpu"}, "H100 with -e cpu"),
    ],
)
def test_what_describes_no_machine_is_refused(hardware, options, message):
    with pytest.raises(InputError, match=message):
        plan("r1-7b", *hardware, **options)
