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

from finback.checkpoint.catalog import CATALOG
from finback.checkpoint.dummy import dummy_checkpoint, random_weights
from finback.models import dense
from finback.models.precision import Recipe, with_one_output_layer, with_precision
from finback.quant.encoding import Encoding
from finback.runners.torch.device import Device
from finback.runners.torch.inputs import Staging
from finback.runners.torch.lowering import Program
from finback.runners.torch.weights import Loader
from support import batches

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DEVICE = Device(torch.device("meta"), kernels=True)


def pretend(target):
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

    def compile_only(*arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def passes(name, precision, shapes):
    """One layer of the model. A shape is (sequences, the rows of each)."""
    config = replace(dummy_checkpoint(CATALOG[name]).config, layers=1)
    kind, _, block = precision.partition("-")
    encoding = Encoding(kind, int(block), symmetric=False) if block else Encoding(kind)
    graph = with_one_output_layer(with_precision(dense.build(config), Recipe(encoding)))
    program = Program(graph, Loader(random_weights(graph.shapes), DEVICE.place), DEVICE)
    program.cache.allocate(100)
    staging = Staging(DEVICE, 4096, 4096)
    for sequences, rows in shapes:
        batch = batches.batch(*[([0] * rows, 0, range(-(-rows // 32)))] * sequences)
        logits = program.run(staging.put(batch))[:, :-7]
        settings, keys = logits.new_empty((sequences, 3)), logits.new_empty(sequences).long()
        DEVICE.forms.draw(logits, logits, settings, keys, staging.drawn)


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
    kernels = pretend(TARGETS[sys.argv[1]])
    for job in json.loads(sys.argv[2]):
        passes(*job)
    print(json.dumps([facts(kernel) for kernel in kernels.values()]))
