"""A GGUF file's tensors as weights, under their Hugging Face names."""

import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback.errors import InputError
from finback.formats.base import RowRange, Weight
from finback.formats.gguf.container import TensorInfo
from finback.quant.codebooks import CODEBOOKS
from finback.quant.encoding import FP16, FP32, Bytes, Encoding, Floats, Rows, to_floats
from finback.quant.records import Records, RecordType

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PARTS = ("gate", "up", "down")
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "mlp.gate",
}
_RENAMED = {"gpt_oss": {"ffn_gate_inp": "mlp.router"}}  # by model_type
_PERMUTED = ("llama", "smollm3")  # whose queries and keys are reordered for llama.cpp's rope


class Shard:
    """It stays open, so a model goes on working if another tool removes its file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def open(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)

    def read(self, start: int, count: int) -> Bytes:
        data = np.empty(count, np.uint8)
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(data.data) < count:
                raise InputError(f"{self._path} has been cut short since it was opened.")
        return data


@dataclass(frozen=True)
class Tensor:
    """As a matrix or a vector: the rows of a stack of matrices follow one another."""

    shard: Shard
    info: TensorInfo
    shape: tuple[int, ...]

    @property
    def encoding(self) -> Encoding:
        return self.info.encoding

    def rows(self, start: int, stop: int) -> Rows:
        size = self.info.row_bytes
        return decoded(
            self.info, self.shard.read(self.info.start + start * size, (stop - start) * size)
        )


def decoded(info: TensorInfo, data: Bytes) -> Rows:
    """Some whole rows of a tensor, from their bytes."""
    encoding, columns = info.encoding, info.shape[-1]
    if not isinstance(encoding, RecordType):
        return data.view(encoding.dtype).reshape((-1, columns) if info.shape[1:] else -1)
    records = data.reshape(len(data) // info.row_bytes, columns // encoding.block, -1)
    return (
        CODEBOOKS[info.type].widen(records)
        if info.type in CODEBOOKS
        else Records(encoding, records)
    )


@dataclass(frozen=True)
class _ByHead:
    """Of each head's `size` rows, these. Whole rows move, so nothing is rounded."""

    whole: Weight
    size: int
    order: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.whole.shape[0] // self.size * len(self.order), *self.whole.shape[1:])

    @property
    def encoding(self) -> Encoding:
        return self.whole.encoding

    def rows(self, start: int, stop: int) -> Rows:
        heads, places = np.divmod(np.arange(start, stop), len(self.order))
        rows = self.whole.rows(int(heads[0]) * self.size, (int(heads[-1]) + 1) * self.size)
        chosen: NDArray[np.intp] = (heads - heads[0]) * self.size + self.order[places]
        if isinstance(rows, np.ndarray):
            return rows[chosen]
        assert isinstance(rows, Records)
        return Records(rows.encoding, rows.codes[chosen])


@dataclass(frozen=True)
class _Joined:
    """Latent attention's up-projection, from its keys' half (transposed) and its values'."""

    keys: Weight
    values: Weight
    heads: int
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads * self.keys.shape[1] + self.values.shape[0], self.values.shape[1]

    def rows(self, start: int, stop: int) -> Floats:
        size = self.shape[0] // self.heads
        first, end = start // size, -(-stop // size)

        def of_heads(half: Weight) -> Floats:
            rows = half.shape[0] // self.heads
            return to_floats(half.rows(first * rows, end * rows)).reshape(end - first, rows, -1)

        rows = np.concatenate([of_heads(self.keys).transpose(0, 2, 1), of_heads(self.values)], 1)
        return rows.reshape(-1, self.shape[1])[start - first * size : stop - first * size]


@dataclass(frozen=True)
class _InFloats:
    whole: Weight
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape

    def rows(self, start: int, stop: int) -> Floats:
        return to_floats(self.whole.rows(start, stop))


@dataclass(frozen=True)
class _Row:
    """One row of a matrix, as a vector."""

    whole: Weight
    index: int
    encoding: Encoding = FP32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape[1:]

    def rows(self, start: int, stop: int) -> Floats:
        return to_floats(self.whole.rows(self.index, self.index + 1)).ravel()[start:stop]


def named_weights(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Weight]:
    """The config has not been checked yet, so a tensor that does not fit it is left as it is."""
    weights: dict[str, Weight] = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if match := re.fullmatch(r"blk\.(\d{1,4})\.(\w+)", module):
            if int(match[1]) < _count(config, "num_hidden_layers"):  # or it is an MTP layer's
                for own, weight in _of_layer(match[2], kind, tensor, config):
                    weights[f"model.layers.{match[1]}.{own}"] = weight
        elif module not in ("rope_freqs", "rope_factors_short", "rope_factors_long"):
            weights[f"{_OUTSIDE.get(module, module)}.{kind}"] = tensor
    for name in [name for name in weights if name.endswith("kv_a_layernorm.weight")]:
        _add_latent(weights, name.rpartition("self_attn.")[0], config)
    return weights


def _count(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    return value if type(value) is int and 0 < value <= 1 << 20 else 1


def _of_layer(
    module: str, kind: str, tensor: Tensor, config: Mapping[str, Any]
) -> Iterator[tuple[str, Weight]]:
    heads, size = _count(config, "num_attention_heads"), _count(config, "head_dim")
    if (match := re.fullmatch(r"ffn_(\w+)_exps", module)) and len(tensor.info.shape) == 3:
        (experts, rows, _), parts = tensor.info.shape, match[1].split("_")
        for expert in range(min(experts, 4096)):
            for index, part in enumerate(parts):
                own = RowRange(
                    tensor, expert * rows + index * rows // len(parts), rows // len(parts)
                )
                yield f"mlp.experts.{expert}.{part}_proj.{kind}", own
    elif match and kind == "bias" and len(tensor.shape) == 2:
        for expert in range(min(tensor.shape[0], 4096)):
            yield f"mlp.experts.{expert}.{match[1]}_proj.bias", _Row(tensor, expert)
    elif module == "ffn_up" and tensor.shape[0] == 2 * (
        width := _count(config, "intermediate_size")
    ):
        for index, part in enumerate(("gate", "up")):
            yield f"mlp.{part}_proj.{kind}", RowRange(tensor, index * width, width)
    elif module == "attn_sinks":
        yield "self_attn.sinks", tensor
    elif module == "exp_probs_b":
        yield "mlp.gate.e_score_correction_bias", tensor
    elif module == "attn_qkv" and (shared := (tensor.shape[0] - heads * size) // 2) > 0:
        starts = (0, heads * size, heads * size + shared, tensor.shape[0])
        for part, (start, stop) in zip("qkv", pairwise(starts), strict=True):
            yield _projection(f"attn_{part}", kind, RowRange(tensor, start, stop - start), config)
    else:
        yield _projection(module, kind, tensor, config)


def _projection(
    module: str, kind: str, weight: Weight, config: Mapping[str, Any]
) -> tuple[str, Weight]:
    size = _count(config, "head_dim")
    if (
        module in ("attn_q", "attn_k")
        and config["model_type"] in _PERMUTED
        and weight.shape[0] % size == 0
    ):
        weight = _ByHead(weight, size, np.r_[0:size:2, 1:size:2])
    names = _IN_LAYER | _RENAMED.get(config["model_type"], {})
    return f"{names.get(module, module)}.{kind}", weight


def _add_latent(weights: dict[str, Weight], layer: str, config: Mapping[str, Any]) -> None:
    """A runner that takes the halves apart gets each as it is stored, if it is whole panels. The
    older layout's keys would have to be transposed across their blocks, so they become floats."""
    name, heads = f"{layer}self_attn.kv_b_proj.weight", _count(config, "num_attention_heads")
    plain, value = _count(config, "qk_nope_head_dim"), _count(config, "v_head_dim")
    rank = _count(config, "kv_lora_rank")
    keys, values = (weights.pop(f"{layer}attn_{half}_b.weight", None) for half in "kv")
    if (
        keys
        and values
        and (keys.shape, values.shape) == ((heads * rank, plain), (heads * value, rank))
    ):
        weights[name] = _Joined(keys, values, heads, _floats_for(values))
    elif (whole := weights.get(name)) and whole.shape[0] == heads * (plain + value):
        keys, values = None, _ByHead(whole, plain + value, np.arange(plain, plain + value))
        weights[name] = _InFloats(whole, _floats_for(whole))
    else:
        return
    for half, weight, rows in (("keys", keys, rank), ("values", values, value)):
        if weight and rows % 32 == 0:
            weights[f"{name}:{half}"] = weight


def _floats_for(weight: Weight) -> Encoding:
    return FP16 if weight.encoding.quantized else weight.encoding
