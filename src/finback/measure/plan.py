"""Whether a model fits some hardware, and how fast its memory would let it be."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from finback import machine
from finback.checkpoint.locate import open_config
from finback.errors import InputError
from finback.llm.choosing import on_gpu
from finback.llm.deployment import UTILIZATION, cache_capacity
from finback.llm.sizing import Sizer
from finback.params import LoadOptions


class Hardware(NamedTuple):
    name: str
    memory: int  # bytes
    bandwidth: float  # bytes per second


# By their makers' data sheets.
GPUS = {
    "mi300x": Hardware("MI300X", 192 << 30, 5.3e12),
    "mi355x": Hardware("MI355X", 288 << 30, 8.0e12),
    "h100": Hardware("H100", 80 << 30, 3.35e12),
    "h200": Hardware("H200", 141 << 30, 4.8e12),
}


@dataclass(frozen=True)
class Bound:
    streams: int
    depth: int
    tokens_per_second: float | None  # of all streams; None if their cache does not fit


@dataclass(frozen=True)
class Plan:
    """Bytes are those of one device."""

    model: str
    precision: str
    hardware: str
    devices: int
    memory: int  # that may be used
    bandwidth: float
    weights: int
    read_per_token: int
    kv_per_token: int
    kv_bytes: int
    context_tokens: int  # in all sequences together
    fits: bool
    advice: str
    estimates: list[Bound]


def make_plan(
    model: str | os.PathLike[str],
    options: LoadOptions,
    hardware: str | None,
    streams: list[int],
    depth: int,
) -> Plan:
    checkpoint = open_config(model, options)
    device, gpu = _hardware(hardware, options)
    torch = gpu or options.runner == "torch"
    devices = options.tensor_parallel_size * options.data_parallel_size
    # How many have requests and a cache of their own, and how many of those share experts.
    sharers = options.tensor_parallel_size if options.exchanges else 1
    engines = sharers * options.data_parallel_size
    sizer = Sizer(checkpoint, options, torch=torch, gpu=gpu)
    sized = sizer.sized(sizer.recipe)
    # Ranks on a CPU share its memory and its bandwidth.
    memory, bandwidth = (x if gpu else x // devices for x in (device.memory, device.bandwidth))
    size, memory = sized.size, int(memory)

    fits = size.fits(memory)
    tokens = cache_capacity(options.kv_cache_memory, size, memory, 1) if fits else 0
    advice = "" if fits else sizer.what_would_fit(memory) + " More devices (-tp) share it." * gpu
    if fits and size.weights + size.beside > memory:
        advice = "Not all experts stay in memory, so the disk will set the speed, not these bounds."

    rows = 1 + (options.most_drafts if options.method == "mtp" else 0)  # were all drafts to stand

    def bound(count: int) -> Bound:
        own = -(-count // engines)  # on the busiest device
        read = size.read_per_step(own * sharers * rows, 0) + own * depth * size.kv_per_token
        speed = count * rows * bandwidth / read
        return Bound(count, depth, speed if fits and own * depth <= tokens else None)

    return Plan(
        model=checkpoint.name,
        precision=sized.precision,
        hardware=device.name,
        devices=devices,
        memory=memory,
        bandwidth=bandwidth,
        weights=size.weights + size.tables,
        read_per_token=size.read_per_token(0),
        kv_per_token=size.kv_per_token,
        kv_bytes=tokens * size.kv_per_token,
        context_tokens=tokens * engines,
        fits=fits,
        advice=advice,
        estimates=[bound(count) for count in streams],
    )


def _hardware(name: str | None, options: LoadOptions) -> tuple[Hardware, bool]:
    """With only the memory that may be used, and whether it is a GPU."""
    share = options.gpu_memory_utilization or UTILIZATION
    if name is not None:
        if name.lower() not in GPUS:
            raise InputError(f"--hardware is one of {', '.join(GPUS)}, not {name!r}.")
        card = GPUS[name.lower()]
        return card._replace(memory=int(card.memory * share)), True
    if on_gpu(options) and machine.gpu():  # and not only on a node of Ray's
        from finback.runners.torch.device import open_device

        device = open_device(gpu=True)
        return Hardware(device.name, device.room(share), device.bandwidth()), True
    if options.device not in ("auto", "cpu"):
        raise InputError(f"There is no {options.device} GPU here to plan for. Use --hardware.")

    from finback.measure.speed import memory_bandwidth

    memory = machine.available_memory()
    bandwidth = memory_bandwidth(options.threads or machine.default_threads())
    return Hardware(machine.cpu_name(), memory, bandwidth), False
