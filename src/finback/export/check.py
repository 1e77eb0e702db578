"""The build's self-check, which runs the written graph in ONNX Runtime a few nodes at a time.

One session for the whole graph would take more memory than the build itself.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from finback.formats.onnx.graph_file import runtime_path
from finback.quant.encoding import Floats

Tensors = dict[str, NDArray[Any]]

_PIECE_BYTES = 48 << 20


def next_logits(folder: Path, decoder: Mapping[str, Any], tokens: Sequence[int]) -> Floats:
    """Runs the exported model on `tokens`, and returns the logits of the next token.

    `decoder` is the "decoder" section of genai_config.json.
    """
    stages = decoder["pipeline"][0].values() if "pipeline" in decoder else [decoder]
    length = decoder.get("sliding_window", {}).get("window_size", len(tokens))
    tensors: Tensors = {
        "input_ids": np.array([[*tokens, *[0] * (length - len(tokens))]]),
        "attention_mask": np.ones((1, length)),
        "position_ids": np.arange(length)[None],
        "past_seq_len": np.array([[length - 1]]),
        "total_seq_len": np.array([length]),
    }
    for stage in stages:
        if stage.get("run_on_prompt", True):
            _run(onnx.load(folder / stage["filename"], load_external_data=False), tensors, folder)
    logits = tensors["logits"][0]
    return np.asarray(logits[min(len(tokens), len(logits)) - 1], np.float32)


def _run(model: onnx.ModelProto, tensors: Tensors, folder: Path) -> None:
    for value in model.graph.input:
        kind = value.type.tensor_type
        empty_cache = [dim.dim_value or int(axis == 0) for axis, dim in enumerate(kind.shape.dim)]
        given = tensors[value.name] if value.name in tensors else np.zeros(empty_cache)
        tensors[value.name] = given.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))

    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [part for node in model.graph.node for part in _in_parts(node, weights)]
    last_read = {name: index for index, node in enumerate(nodes) for name in node.input}
    last_read |= {value.name: len(nodes) for value in model.graph.output}
    start, size = 0, 0
    for stop, node in enumerate(nodes, 1):
        size += sum(_bytes(weights[name]) for name in node.input if name in weights)
        if size < _PIECE_BYTES and stop < len(nodes):
            continue
        piece = nodes[start:stop]
        wanted = [
            name for n in piece for name in n.output if name and last_read.get(name, 0) >= stop
        ]
        tensors |= _run_piece(model, piece, wanted, weights, tensors, folder)
        for name in [name for name in tensors if start <= last_read.get(name, -1) < stop]:
            del tensors[name]
        start, size = stop, 0


def _run_piece(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    wanted: Sequence[str],
    weights: Mapping[str, onnx.TensorProto],
    tensors: Tensors,
    folder: Path,
) -> Tensors:
    read = {name for node in nodes for name in node.input}
    feeds = {name: tensors[name] for name in read & tensors.keys()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in wanted]
    graph = helper.make_graph(
        nodes, "piece", inputs, outputs, [weights[n] for n in read & weights.keys()]
    )
    piece = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 3, False
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", runtime_path(folder)
    )
    session = onnxruntime.InferenceSession(
        piece.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return dict(zip(wanted, session.run(wanted, feeds), strict=True))


def _in_parts(
    node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]
) -> Iterator[onnx.NodeProto]:
    """Splits a large MatMulNBits, such as the output layer, into several by ranges of rows."""
    if node.op_type != "MatMulNBits" or _bytes(codes := weights[node.input[1]]) < 2 * _PIECE_BYTES:
        yield node
        return
    rows, outputs = codes.dims[0], []
    step = rows * _PIECE_BYTES // _bytes(codes)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        parts = [_rows_of(weights[name], start, count) for name in node.input[1:]]
        weights |= {part.name: part for part in parts}
        outputs.append(f"{node.output[0]}[{start}]")
        form = {a.name: helper.get_attribute_value(a) for a in node.attribute} | {"N": count}
        inputs = [node.input[0], *(part.name for part in parts)]
        yield helper.make_node(node.op_type, inputs, outputs[-1:], domain=node.domain, **form)
    yield helper.make_node("Concat", outputs, node.output, axis=-1)


def _rows_of(tensor: onnx.TensorProto, start: int, count: int) -> onnx.TensorProto:
    part, row_bytes = onnx.TensorProto(), _bytes(tensor) // tensor.dims[0]
    part.CopyFrom(tensor)
    part.name, part.dims[0] = f"{tensor.name}[{start}]", count
    entries = {entry.key: entry for entry in part.external_data}
    entries["offset"].value = str(int(entries["offset"].value) + start * row_bytes)
    entries["length"].value = str(count * row_bytes)
    return part


def _bytes(tensor: onnx.TensorProto) -> int:
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
