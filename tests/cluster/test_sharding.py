"""Which shard of the weights each rank gets, tested without processes."""

import math
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from support.hardware import CARD, CPU

from finback import LLM, InputError
from finback.bench.estimate import estimate
from finback.bench.sheets import SHEETS
from finback.graph.ops import AllToAll, Experts
from finback.graph.passes.sharding import Parallelism, shard
from finback.graph.passes.slices import sliced
from finback.hub.locate import open_checkpoint, open_config
from finback.loading.plan import plan
from finback.options import LoadOptions
from finback.quant.encoding import to_floats
from finback.quant.small_floats import Fp8


def params(graph):
    return {param.name: param for node in graph.nodes for param in node.params}


def stored_bytes(param):
    count = math.prod(param.shape)
    if isinstance(param.encoding, Fp8):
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
    planned = plan(open_config("r1-0528", options), options, CARD)
    graph, parallelism = planned.graph, Parallelism.of(options)
    tracemalloc.start()
    first = params(shard(graph, 0, parallelism))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6

    whole, shares = params(graph), defaultdict(list)
    for rank in range(ranks):
        for name, param in params(shard(graph, rank, parallelism)).items():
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

    planned = estimate("r1-0528", options, SHEETS["mi300x"], [1], 1024).weights
    assert sum(map(stored_bytes, first.values())) == pytest.approx(planned, rel=1e-4)


@pytest.mark.parametrize("form", ["fp8", "override", "global"])
def test_a_rank_reads_its_own_values_and_no_others(splittable, form):
    options = LoadOptions(tensor_parallel_size=4, precision="fp32")
    checkpoint = open_checkpoint(splittable(form), options)
    graph = plan(checkpoint, options, CPU).graph
    share = shard(graph, 2, Parallelism(4))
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
    graph = LLM(splittable("fp8"), runner="torch", lazy=True).plan.graph
    layer = next(iter(graph.of_kind(Experts)))
    homes = [
        next(iter(shard(graph, r, Parallelism(4, True, AllToAll())).of_kind(Experts)))
        for r in range(4)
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
    def all_to_all(**more):
        return Parallelism.of(LoadOptions(tensor_parallel_size=2, **more)).all_to_all

    assert all_to_all(enable_dp_attention=True) == AllToAll(False, False)
    monkeypatch.setenv("ATOM_MORI_FP4_DISPATCH", "1")
    monkeypatch.setenv("ATOM_MORI_COMBINE_QUANT", "fp8_blockwise")
    assert all_to_all() is None
    assert all_to_all(enable_dp_attention=True) == AllToAll(True, True)
    assert all_to_all(enable_dp_attention=True, moe_dispatch="bf16") == AllToAll(False, True)
    monkeypatch.setenv("ATOM_MORI_COMBINE_QUANT", "int3")
    with pytest.raises(InputError, match="fp8_blockwise"):
        all_to_all(enable_dp_attention=True)
