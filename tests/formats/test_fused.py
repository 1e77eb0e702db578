"""Fused projections and stacked experts, in each form that they are published in."""

import numpy as np
import pytest
from support import deepseek, oracle, tiny

from finback import LLM, InputError
from finback.graph.passes.sharding import Parallelism, shard
from finback.graph.passes.slices import sliced

TOKENS = tiny.tokens(60)


def test_blocks_of_fp8_are_kept_unless_they_span_two_projections(tiny_model, tmp_path, runner):
    source = tiny_model("phi3-even")
    folder, exact = deepseek.quantize(source, tmp_path / "whole", "fp8", block=32)
    logits = LLM(folder, runner=runner, precision="fp32").logits(TOKENS)
    assert oracle.relative_error(logits, oracle.logits(exact, TOKENS)) < 1e-4
    with pytest.raises(InputError, match="blocks of fp8 that span two of its projections"):
        LLM(deepseek.quantize(source, tmp_path / "across", "fp8", block=64)[0], runner=runner)


def test_stacks_in_bf16_are_those_that_transformers_reads(tiny_model, tmp_path):
    import torch

    folder = tiny.copy(tiny_model("gpt-oss"), tmp_path / "bf16")
    oracle.model(tiny_model("gpt-oss")).to(torch.bfloat16).save_pretrained(folder)
    logits = LLM(folder, precision="fp32").logits(TOKENS)
    assert oracle.relative_error(logits, oracle.logits(folder, TOKENS)) < 1e-4


def test_a_stack_without_its_scales_is_named(tiny_model, tmp_path):
    folder, _ = tiny.with_mxfp4_experts(tiny_model("gpt-oss-even"), tmp_path)
    name = "model.layers.1.mlp.experts.down_proj_scales"
    tiny.edit_weights(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(InputError, match=f"{name} is missing"):
        LLM(folder)


def test_ranks_share_the_sinks_and_have_whole_experts_with_their_biases(tiny_model):
    llm = LLM(tiny_model("gpt-oss"), precision="fp32", lazy=True)
    plan, weights = llm.plan, llm.planned.stored_weights()
    shares = [shard(plan.graph, rank, Parallelism(2)) for rank in range(2)]
    name = "model.layers.0.self_attn.sinks"
    sinks = [sliced(weights, share).floats(name) for share in shares]
    assert np.array_equal(np.concatenate(sinks), weights.floats(name))
    whole, *own = (
        [name for name in graph.shapes if ".experts." in name] for graph in (plan.graph, *shares)
    )
    assert sorted(own[0] + own[1]) == sorted(whole)
