"""Compiles, for a card that is not there, every kernel that some models' passes launch.

A script, since Triton either interprets or compiles for the life of a process. The passes run on
tensors without memory, so the kernels get the arguments and tiles that they would get on the card.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.hub.catalog import CATALOG
from finback.hub.dummy import dummy_checkpoint, random_weights
from finback.loading.plan import plan
from finback.options import LoadOptions
from finback.runners.torch.device import Device, fp8_type
from finback.runners.torch.inputs import Staging
from finback.runners.torch.loader import Loader
from finback.runners.torch.lowering import Program
from support import batches, deepseek
from support.hardware import CARD

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
}


def pretend(target, left_out=()):
    """Makes launches only compile. Returns the kernels, which are added as they come."""
    torch.version.hip = "6" if target.backend == "hip" else None
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        if function.__name__ not in left_out:
            kernel = run(function, *arguments, **options | {"warmup": True})
            compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def passes(device, name, precision, shapes, cache="auto"):
    """One layer of the model. A shape is (sequences, the rows of each).

    After a colon, the name may have a form of DeepSeek's checkpoints; the layer then has experts.
    """
    name, _, form = name.partition(":")
    changes = {"num_hidden_layers": 1}
    if form:
        scheme = None if form == "floats" else deepseek.settings(form)
        changes |= {"first_k_dense_replace": 0, "quantization_config": scheme}
    checkpoint = dummy_checkpoint(replace(CATALOG[name], config=CATALOG[name].config | changes))
    kind, _, block = precision.partition("-")
    blocks = {"quant_block_size": int(block), "quant_asymmetric": True} if block else {}
    options = LoadOptions(precision=kind, kv_cache_dtype=cache, **blocks)
    graph = plan(checkpoint, options, CARD).graph.with_states()  # every row then meets every matmul
    program = Program(graph, Loader(random_weights(graph.shapes), device), device)
    program.cache.allocate(100)
    staging = Staging(device, 4096, 4096, graph.outputs["states"].width)
    for sequences, rows in shapes:
        batch = batches.batch(*[([0] * rows, 0, range(-(-rows // 32)))] * sequences)
        logits = program.run(staging.put(batch))[:, :-7]
        settings, keys = logits.new_empty((sequences, 3)), logits.new_empty(sequences).long()
        device.ops.sample(logits, logits, settings, keys, staging.sampled)


def facts(kernel):
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "bytes": len(kernel.asm.get("cubin") or kernel.asm["hsaco"]),
        "atomic": "tt.atomic" in kernel.asm["ttir"],
        "rough": any(word in code for word in ("cos.approx", "sin.approx", "tf32", "xf32")),
    }


if __name__ == "__main__":
    card = TARGETS[sys.argv[1]]
    kernels = pretend(card, left_out=sys.argv[3:])
    nowhere = Device(torch.device("meta"), True, fp8_type(card.arch))
    for job in json.loads(sys.argv[2]):
        passes(nowhere, *job)
    print(json.dumps([facts(kernel) for kernel in kernels.values()]))
