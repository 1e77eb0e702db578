"""Which runner takes a model, and on what. Each is imported only once it is chosen."""

import logging
from importlib import util

from finback import machine
from finback.checkpoint.locate import wants_onnxruntime
from finback.errors import FinbackError, InputError
from finback.llm.deployment import Deployment
from finback.llm.model import Model
from finback.params import LoadOptions

log = logging.getLogger(__name__)

_DEVICES = {"native": ("auto", "cpu"), "torch": ("auto", "cpu", "cuda", "rocm")}
_INSTALL_TORCH = "`pip install torch`"


def check_runner(options: LoadOptions) -> None:
    """What can be refused before the model is looked for."""
    runner, device = options.runner, options.device
    if runner in _DEVICES and device not in _DEVICES[runner]:
        raise InputError(f"The {runner} runner cannot run on -e {device}. Drop --runner.")
    if runner == "torch" and not util.find_spec("torch"):
        raise FinbackError(f"The torch runner needs PyTorch: {_INSTALL_TORCH}.")
    if runner == "torch" and device in ("cuda", "rocm") and not on_gpu(options):
        raise _no_gpu(device)


def on_gpu(options: LoadOptions) -> bool:
    """Whether the torch runner drives a GPU. Ray's nodes may have one that this machine lacks."""
    if options.runner not in (None, "torch"):
        return False
    if options.device in ("cuda", "rocm"):
        return bool(options.ray_address) or machine.gpu() == options.device
    return options.device == "auto" and machine.gpu() is not None


def deploy(model: Model, options: LoadOptions, reserved: int = 0) -> Deployment:
    """`reserved` is memory that another model will take."""
    deployment = _deploy(model, options, reserved)
    if options.gpu_memory_utilization and not deployment.gpu_bandwidth:
        log.warning(
            "--gpu-memory-utilization has no effect on %s. --kv-cache-memory bounds the cache.",
            deployment.backend if deployment.runner == "onnxruntime" else "a CPU",
        )
    return deployment


def _deploy(model: Model, options: LoadOptions, reserved: int) -> Deployment:
    onnx, name, device = model.checkpoint.onnx, model.checkpoint.name, options.device
    if onnx is None and wants_onnxruntime(options):
        if not options.runner and device in ("cuda", "rocm"):
            raise _no_gpu(device)
        raise InputError(
            f"{name} cannot run on {options.runner or device}, which needs an ONNX folder. "
            "`finback build` makes one; -e cpu runs it as it is."
        )
    gpu = on_gpu(options)
    on_torch = gpu or options.runner == "torch"
    if onnx:
        from finback.llm import on_onnxruntime

        if onnx.obstacle and options.runner in _DEVICES:
            raise InputError(
                f"The {options.runner} runner cannot take {name}, since {onnx.obstacle}."
            )
        if onnx.obstacle or (not on_torch and on_onnxruntime.has_its_device(onnx, options)):
            return on_onnxruntime.deploy(model, onnx, options)
    if on_torch:
        from finback.llm.on_torch import deploy as deploy_on_torch

        return deploy_on_torch(model, options, reserved, gpu=gpu)

    from finback.llm import on_native

    return on_native.deploy(model, options, reserved)


def _no_gpu(device: str) -> FinbackError:
    if not util.find_spec("torch"):
        return FinbackError(f"-e {device} needs PyTorch: {_INSTALL_TORCH}. -e cpu does not.")
    import torch

    built_for = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else None
    cause = (
        f"finds no {device} GPU. Check the driver with `finback doctor`"
        if built_for == device
        else f"is not built for {device}. Install a build that is"
    )
    return FinbackError(f"PyTorch {torch.__version__} {cause}, or use -e cpu.")
