"""Chooses each stage's execution provider and options, and opens its session."""

from collections.abc import Collection, Mapping
from functools import cache
from importlib import util
from typing import Any

from finback.errors import FinbackError, InputError
from finback.formats.onnx.graph_file import GraphFile, runtime_path
from finback.formats.onnx.settings import Stage
from finback.options.loading import Device

Providers = Mapping[str, Mapping[str, str]]  # options by GenAI's name; the CPU is implied

# ONNX Runtime's name for each provider, and the package that has it.
_KNOWN = {
    "cuda": ("CUDAExecutionProvider", "onnxruntime-gpu"),
    "rocm": ("MIGraphXExecutionProvider", "onnxruntime-migraphx"),
    "migraphx": ("MIGraphXExecutionProvider", "onnxruntime-migraphx"),
    "dml": ("DmlExecutionProvider", "onnxruntime-directml"),
    "qnn": ("QNNExecutionProvider", "onnxruntime-qnn"),
    "openvino": ("OpenVINOExecutionProvider", "onnxruntime-openvino"),
    "webgpu": ("WebGpuExecutionProvider", "onnxruntime-webgpu"),
    "vitisai": ("VitisAIExecutionProvider", None),
}
_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
# Graph capture needs fixed buffers, and this runner's grow.
_CAPTURE = ("enable_cuda_graph", "enable_graph_capture")
_NUMBERED = ("cuda", "rocm", "migraphx", "dml")  # those that take a device_id
_QNN = _KNOWN["qnn"][0]


def installed() -> list[str]:
    try:
        import onnxruntime
    except ImportError:
        return []
    return [*onnxruntime.get_available_providers(), *[_QNN] * bool(_qnn_devices())]


@cache
def _qnn_devices() -> list[Any]:
    """Registers the plug-in of onnxruntime-qnn 2.0 or later, and returns its NPUs."""
    if not util.find_spec("onnxruntime_qnn"):
        return []
    import onnxruntime
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library(_QNN, onnxruntime_qnn.get_library_path())
    own = (each for each in onnxruntime.get_ep_devices() if each.ep_name == _QNN)
    return [each for each in own if each.device.type.name == "NPU"]


def on_device(providers: Providers, index: int) -> Providers:
    """Returns the execution providers with `index` added to each one's device_id.

    This gives each replica its own device. Providers without numbered devices are unchanged.
    """
    return {
        name: {**own, "device_id": str(int(own.get("device_id", 0)) + index)}
        if index and name in _NUMBERED
        else own
        for name, own in providers.items()
    }


def is_among(name: str, available: Collection[str]) -> bool:
    """Returns whether the provider that GenAI calls `name` is available in ONNX Runtime."""
    return name in _KNOWN and _KNOWN[name][0] in available


def _source(name: str) -> str:
    package = _KNOWN[name][1]
    return f"`pip install {package}`" if package else "the build that the NPU's maker ships"


def providers_for(
    stage: Stage, graph: GraphFile, device: Device, is_pipeline: bool, available: Collection[str]
) -> Providers:
    """Returns a stage's providers: the config's, or those of the device that the user chose. In a
    pipeline, a stage that names none stays on the CPU."""
    own = stage.session.providers
    if device == "cpu" or (is_pipeline and not own and device == "qnn"):
        chosen: Providers = {}
    else:
        chosen = own if device == "auto" else {device: own.get(device, {})}
    missing = [name for name in chosen if not is_among(name, available)]
    if graph.is_compiled and (missing or not chosen):
        package = _source(next((name for name in own if name in _KNOWN), "qnn"))
        raise FinbackError(
            f"The stage {stage.name} is compiled for an NPU, and nothing else can run it. It needs "
            f"a machine with that NPU, and {package}. Here, use the model's CPU folder."
        )
    if missing and missing[0] not in _KNOWN:
        raise InputError(f"The provider {missing[0]} is not supported. -e cpu runs on the CPU.")
    if missing:
        raise FinbackError(
            f"ONNX Runtime's {missing[0]} provider is not installed, or finds no device. Replace "
            f"onnxruntime with {_source(missing[0])}, or run on the CPU with -e cpu."
        )
    if not available:
        raise FinbackError("This model runs in ONNX Runtime: `pip install onnxruntime`.")
    return chosen


def open_session(
    stage: Stage, graph: GraphFile, providers: Providers, threads: int | None, default_threads: int
) -> Any:
    """Opens a stage's session. `threads` is the user's choice, which overrides the config's."""
    import onnxruntime

    given = {
        "intra_op_num_threads": default_threads,
        "log_severity_level": 3,
        **stage.session.options,
    }
    given["intra_op_num_threads"] = threads or given["intra_op_num_threads"]
    options = onnxruntime.SessionOptions()
    if (level := given.pop("graph_optimization_level", _LEVELS[-1])) not in _LEVELS:
        raise InputError(
            f"graph_optimization_level must be one of {', '.join(_LEVELS)}, not {level}."
        )
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    for key, value in given.items():
        setattr(options, key.replace("log_id", "logid"), value)
    # Without it, the stages for prompts and for tokens would each hold the weights.
    shared = {"ep.share_ep_contexts": "1"} if "qnn" in providers else {}
    for key, value in {**shared, **stage.session.entries}.items():
        options.add_session_config_entry(key, value)
    if "dml" in providers:
        options.enable_mem_pattern = False  # which DirectML cannot do

    listed = [
        (_KNOWN[name][0], {key: value for key, value in each.items() if key not in _CAPTURE})
        for name, each in providers.items()
    ]
    path = runtime_path(graph.path)
    is_plug_in = "qnn" in providers and _qnn_devices()
    try:
        if is_plug_in:
            options.add_provider_for_devices(_qnn_devices()[:1], dict(listed)[_QNN])
        by_name = None if is_plug_in else [*listed, ("CPUExecutionProvider", {})]
        session = onnxruntime.InferenceSession(path, options, by_name, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise FinbackError(f"ONNX Runtime could not load {graph.path}: {error}") from error
    for name, _ in listed:
        if name not in session.get_providers():
            raise FinbackError(
                f"{name} is installed but did not start. Check its drivers, or use -e cpu."
            )
    return session
