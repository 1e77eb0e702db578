"""Deploying on several ranks or replicas."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from finback import machine
from finback.checkpoint.locate import resolve, wants_onnxruntime
from finback.cluster.fleet import Fleet, Shape
from finback.cluster.host import Assemble, Place
from finback.cluster.on_ray import RayCluster
from finback.cluster.processes import ThisMachine
from finback.errors import FinbackError, InputError
from finback.llm.choosing import on_gpu
from finback.llm.deployment import Deployment, fitting_context
from finback.llm.drafting import Setup, check_method, method_for
from finback.llm.model import Model
from finback.llm.sizing import Sizer, too_large
from finback.params import LoadOptions
from finback.runners.base import Runners


class ClusterSetup:
    """This process decides and schedules; it holds no weights."""

    def __init__(self, model: Model, options: LoadOptions) -> None:
        ranks, replicas = options.tensor_parallel_size, options.data_parallel_size
        check_method(model, options)
        self._shape = Shape(replicas, ranks, options.exchanges, options.rank_timeout)
        self._gpu = on_gpu(options)
        if options.ray_address:
            self.deployment = self._foreseen(model, options)
        else:
            self.deployment, options = self._shared(model, options)
            self._gpu &= self.deployment.runner == "torch"
        self.method = method_for(options, self.deployment.runner)
        self._options = replace(options, max_model_len=self.deployment.context)
        self._name = _absolute(model.name)

    def start(self) -> Fleet:
        address = self._options.ray_address
        site = RayCluster(address, gpu=self._gpu) if address else ThisMachine()
        return Fleet(site, self._shape, partial(_load, self._name, self._options, self._gpu))

    def _shared(self, model: Model, options: LoadOptions) -> tuple[Deployment, LoadOptions]:
        """One process's deployment, and options that give it its share of this machine."""
        count = self._shape.ranks * self._shape.replicas
        if self._gpu and (found := machine.gpu_count()) < count:
            raise InputError(
                f"-tp and -dp ask for {count} GPUs, but this machine has {found}. Lower them, or "
                "add machines with --ray-address."
            )
        one = Setup(model, options).deployment
        threads = options.threads or max(1, model.threads // count)
        options, one = replace(options, threads=threads), replace(one, threads=threads)
        if self._gpu or one.runner == "onnxruntime" or options.kv_cache_memory:
            return one, options
        size, memory = one.size, machine.available_memory()
        common = size.weights if size.mapped else 0  # a mapped file is in memory once for all
        share = min(memory, common) + max(memory - common, 0) // count
        if not size.fits(share):
            advice = f"That is the share of each of {count} processes; lower -tp or -dp."
            raise too_large(model.checkpoint, one.precision, size, share, advice)
        pages = min(one.page_count, size.tokens_within(share) // one.page_size)
        context = fitting_context(one.context, options.max_model_len, pages * one.page_size)
        if pages < one.page_count:
            options = replace(options, kv_cache_memory=pages * one.page_size * size.kv_per_token)
        return replace(one, context=context, page_count=pages), options

    def _foreseen(self, model: Model, options: LoadOptions) -> Deployment:
        """Each node checks its own memory, when its ranks start."""
        if model.checkpoint.onnx or (not self._gpu and wants_onnxruntime(options)):
            raise InputError(
                "ONNX models and ONNX Runtime keep to one machine. Drop --ray-address."
            )
        torch = self._gpu or options.runner == "torch"
        sizer = Sizer(model.checkpoint, options, torch=torch, gpu=self._gpu)
        sized = sizer.sized(sizer.recipe)
        return Deployment(
            runner="torch" if torch else "native",
            backend=f"{'GPUs' if self._gpu else 'CPUs'} of Ray",
            precision=sized.precision,
            threads=model.threads,
            context=model.context,
            page_size=0,
            page_count=0,
            size=sized.size,
            graph=sized.graph,
            start=_elsewhere,
        )


def _elsewhere(*_: object) -> NoReturn:
    raise FinbackError("This model's weights are loaded by its ranks.")


def _absolute(model: str | os.PathLike[str]) -> str | Path:
    return place if isinstance(place := resolve(model), Path) else os.fspath(model)


def _load(
    name: str | Path, options: LoadOptions, gpu: bool, place: Place
) -> tuple[Runners, Assemble]:
    """In a rank's own process."""
    if gpu or options.tensor_parallel_size > 1:
        from finback.runners.torch import collectives

        ranks = options.tensor_parallel_size
        collectives.join(
            place.rendezvous, place.interface, place.rank, ranks, place.gpu if gpu else None
        )
    device = options.device if gpu or options.device != "auto" else "cpu"
    own = replace(options, device=device, ray_address=None)
    return Setup(Model(name, own, place.rank), own).open()
