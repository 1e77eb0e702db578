"""A dense layer and an expert layer of the 671B model at their true width, beside llama.cpp."""

import argparse
import math
import os
import tempfile
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.turns import ratio, spread, take_turns
from benchmarks.workspace import ROOT, made
from finback import LLM, machine
from finback.bench.speed import Workloads, memory_bandwidth
from finback.hub.catalog import CATALOG, Markers
from finback.models.deepseek_v3 import DeepSeekV3

NAME, TOKENS = "r1-0528-slice", 64
# A small output layer, which in a slice would otherwise be nearly half of what a token reads.
SLICE = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
SLICE |= {"vocab_size": 4096, "quantization_config": None}


def add_to_catalog() -> None:
    whole = CATALOG["r1-0528"]
    config, markers = whole.config | SLICE, Markers(0, 1, 2, 3, 4, 5)
    CATALOG[NAME] = replace(whole, repo=NAME, config=config, markers=markers)


def gguf_shapes(config: DeepSeekV3) -> dict[str, tuple[int, ...]]:
    """In llama.cpp's absorbed form, which is its fastest."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    latent, experts, width = config.latent, config.routing.experts, config.moe_intermediate_size

    def mlp(suffix: str, size: int, *stack: int) -> dict[str, tuple[int, ...]]:
        inward = {f"ffn_{name}{suffix}": (*stack, size, hidden) for name in ("gate", "up")}
        return inward | {f"ffn_down{suffix}": (*stack, hidden, size)}

    common = dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,)) | {
        "attn_q_a": (config.q_lora_rank, hidden),
        "attn_q_a_norm": (config.q_lora_rank,),
        "attn_q_b": (heads * (latent.nope_dim + latent.rope_dim), config.q_lora_rank),
        "attn_kv_a_mqa": (latent.rank + latent.rope_dim, hidden),
        "attn_kv_a_norm": (latent.rank,),
        "attn_k_b": (heads, latent.rank, latent.nope_dim),
        "attn_v_b": (heads, latent.value_dim, latent.rank),
        "attn_output": (hidden, heads * latent.value_dim),
    }
    routed = (
        {"ffn_gate_inp": (experts, hidden)} | mlp("_exps", width, experts) | mlp("_shexp", width)
    )
    found = dict.fromkeys(["token_embd", "output"], (config.vocab_size, hidden))
    found["output_norm"] = (hidden,)
    for index, own in enumerate([mlp("", config.intermediate_size), routed]):
        found |= {f"blk.{index}.{name}": shape for name, shape in (common | own).items()}
    return {f"{n}.weight": shape for n, shape in found.items()} | {
        "blk.1.exp_probs_b.bias": (experts,)
    }


def write_gguf(config: DeepSeekV3, file: Path) -> None:
    """Every matrix but the router in Q4_0: fewer bytes than its own quantiser would leave."""
    writer = gguf.GGUFWriter(file, "deepseek2", use_temp_file=True)
    latent, routing = config.latent, config.routing
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": 8192,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
        "layer_norm_rms_eps": config.rms_norm_eps,
        "head_count": config.num_attention_heads,
        "head_count_kv": 1,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": latent.rank,
        "key_length": latent.rank + latent.rope_dim,
        "value_length": latent.rank,
        "key_length_mla": latent.nope_dim + latent.rope_dim,
        "value_length_mla": latent.value_dim,
        "rope_dimension_count": latent.rope_dim,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_count": routing.experts,
        "expert_used_count": routing.chosen,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": routing.groups,
        "expert_group_used_count": routing.kept_groups,
        "expert_weights_scale": routing.gain,
        "expert_weights_norm": routing.normalize,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
    }
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)

    q4, noise = (
        gguf.GGMLQuantizationType.Q4_0,
        np.random.default_rng(0).normal(0, 0.02, 32 * 100_003),
    )
    blocks = gguf.quantize(noise.astype(np.float32), q4)
    for name, shape in gguf_shapes(config).items():
        if len(shape) == 1 or "gate_inp" in name:
            writer.add_tensor(name, np.resize(noise + ("norm" in name), shape).astype(np.float32))
        else:
            data = np.resize(blocks, math.prod(shape) // 32 * 18).reshape(*shape[:-1], -1)
            writer.add_tensor(name, data, raw_dtype=q4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(threads: int, rounds: int) -> None:
    llm = LLM(NAME, load_format="dummy", precision="int4", device="cpu", threads=threads)
    folder = made(f"{NAME}-gguf", lambda folder: write_gguf(llm.config, folder / "model.gguf"))
    theirs = LlamaCpp(NAME, {"Q4_0": folder / "model.gguf"}, threads)
    ours, rates = Workloads(llm), {}
    rows = {
        "Decode": methodcaller("decode", 0, TOKENS),
        "Decode at depth 512": methodcaller("decode", 512, TOKENS),
        "Prefill 256": methodcaller("prefill", 256),
    }
    for row, work in rows.items():
        theirs.tune(row, work)
        work(ours), work(theirs)  # to warm up
        runs = {"Finback": partial(work, ours), theirs.name: partial(work, theirs)}
        rates[row] = take_turns(
            row, runs | {"GB/s": lambda: memory_bandwidth(threads) / 1e9}, rounds
        )

    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads, drafting off\n")
    print("| Tokens/s | Finback | llama.cpp | Ratio |\n|---|---|---|---|")
    for row, (mine, other, _) in ((row, own.values()) for row, own in rates.items()):
        print(f"| {row} | {spread(mine)} | {spread(other)} | {ratio(mine, other):.2f}x |")
    read, (mine, _, bandwidths) = (
        llm.plan.size.read_per_token(TOKENS // 2) / 1e9,
        rates["Decode"].values(),
    )
    share = read * ratio(mine, bandwidths)
    print(f"\nA token reads {read:.3f} GB: decode uses {share:.0%} of {spread(bandwidths)} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    add_to_catalog()
    ROOT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as home:
        os.environ["FINBACK_HOME"] = home
        compare(arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
