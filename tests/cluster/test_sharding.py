"""Who gets what, with no processes."""

import math
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest

from finback import LLM, InputError
from finback.checkpoint.locate import open_checkpoint, open_config
from finback.llm.sizing import Sizer
from finback.measure.plan import make_plan
from finback.models.graph import Experts, Wires
from finback.models.precision import Recipe
from finback.models.sharding import Layout, shard
from finback.models.slices import sliced
from finback.params import LoadOptions
from finback.quant.encoding import FP32, to_floats


def params(graph):
    return {param.name: param for node in graph.nodes for param in node.params}


def stored_bytes(param):
    count = math.prod(param.shape)
    if param.encoding.precision == "fp8":
        return count + 4 * math.prod(math.ceil(side / 128) for side in param.shape)
    return count * param.encoding.bits // 8


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(8, {}, marks=pytest.mark.slow),
        pytest.param(16, {}, marks=pytest.mark.slow),
        pytest.param(8, {"enable_expert_parallel": True}, marks=pytest.mark.slow),
        (8, {"enable_dp_attention": True}),
    ],
)
def test_the_671b_is_covered_exactly_and_as_planned(ranks, more):
    options = LoadOptions(tensor_parallel_size=ranks, **more)
    sizer = Sizer(open_config("r1-0528", options), options, torch=True, gpu=True)
    graph, layout = sizer.sized(sizer.recipe).graph, Layout.of(options)
    tracemalloc.start()
    first = params(shard(graph, 0, layout))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6

    whole, shares = params(graph), defaultdict(list)
    for rank in range(ranks):
        for name, param in params(shard(graph, rank, layout)).items():
            shares[name].append(param)
    assert shares.keys() == whole.keys()
    for name, each in shares.items():
        if each[0].part is None:  # one rank's expert, or what all need
            assert each == [whole[name]] * (1 if ".experts." in name else ranks)
            assert bool(more) or ".experts." not in name
            continue
        axis, end = each[0].part.axis, 0
        for param in each:
            assert param.part == (whole[name].shape, axis, end)
            assert param.encoding.precision != "fp8" or end % 128 == 0
            end += param.shape[axis]
        assert end == whole[name].shape[axis]

    planned = make_plan("r1-0528", options, "mi300x", [1], 1024).weights
    assert sum(map(stored_bytes, first.values())) == pytest.approx(planned, rel=1e-4)


@pytest.mark.parametrize("form", ["fp8", "override", "global"])
def test_a_rank_reads_its_own_values_and_no_others(splittable, form):
    options = LoadOptions(tensor_parallel_size=4, precision="fp32")
    checkpoint = open_checkpoint(splittable(form), options)
    graph = Sizer(checkpoint, options, torch=True).sized(Recipe(FP32)).graph
    share = shard(graph, 2, Layout(4))
    weights = checkpoint.weights(graph.shapes)
    own, axes = sliced(weights, share), set()
    for name, param in params(share).items():
        if param.part:
            _, axis, start = param.part
            whole = to_floats(weights[name].rows(0, weights[name].shape[0]))
            wanted = whole.take(range(start, start + param.shape[axis]), axis)
            assert np.array_equal(to_floats(own[name].rows(0, param.shape[0])), wanted)
            axes.add(axis)
    assert axes == {0, 1}


def test_each_expert_has_one_home(splittable):
    graph = LLM(splittable("fp8"), runner="torch", lazy=True).deployment.graph
    layer = next(iter(graph.of_kind(Experts)))
    homes = [
        next(iter(shard(graph, r, Layout(4, True, Wires())).of_kind(Experts))) for r in range(4)
    ]
    assert sum((home.experts for home in homes), ()) == layer.experts
    assert [home.first for home in homes] == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, r"size of 1, 2, 4, 8\."),
        (
            {"tensor_parallel_size": 3, "enable_dp_attention": True},
            r"16 experts.* 1, 2, 4, 8, 16\.",
        ),
        ({"tensor_parallel_size": 2, "runner": "native"}, "-dp takes any"),
        ({"enable_expert_parallel": True}, "size above 1"),
        ({"tensor_parallel_size": 2, "moe_dispatch": "fp4"}, "only with --enable-dp-attention"),
        ({"tensor_parallel_size": 2, "draft_model": "r1-1.5b"}, "cannot be split"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(splittable, options, message):
    with pytest.raises(InputError, match=message):
        LLM(splittable("fp8"), **options, lazy=True)


def test_a_dense_model_has_no_experts_to_share(tiny_model):
    with pytest.raises(InputError, match="no experts"):
        LLM(tiny_model("qwen3-wide"), tensor_parallel_size=2, enable_expert_parallel=True)


def test_atoms_variables_narrow_the_wires_unless_a_flag_says_otherwise(monkeypatch):
    def wires(**more):
        return Layout.of(LoadOptions(tensor_parallel_size=2, **more)).wires

    assert wires(enable_dp_attention=True) == Wires(False, False)
    monkeypatch.setenv("ATOM_MORI_FP4_DISPATCH", "1")
    monkeypatch.setenv("ATOM_MORI_COMBINE_QUANT", "fp8_blockwise")
    assert wires() is None
    assert wires(enable_dp_attention=True) == Wires(True, True)
    assert wires(enable_dp_attention=True, moe_dispatch="bf16") == Wires(False, True)
    monkeypatch.setenv("ATOM_MORI_COMBINE_QUANT", "int3")
    with pytest.raises(InputError, match="fp8_blockwise"):
        wires(enable_dp_attention=True)
