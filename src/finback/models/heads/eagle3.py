"""EAGLE-3: one decoder layer over the model's hidden states from several depths.

It is read in the layouts of the original code, SpecForge, Speculators and DeepSpec, and as GGUF.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from finback.errors import InputError
from finback.files.documents import Count, Document
from finback.formats.base import Weight
from finback.formats.gguf.model import GgufModel
from finback.formats.tensor_file import StoredTensor
from finback.graph.builder import Builder
from finback.graph.graph import Graph
from finback.models import gguf
from finback.models.heads.base import PREFIX, Head, OpenHead, side_by_side, tap_inputs
from finback.models.llama import EMBEDDING, Llama
from finback.models.qwen3 import Qwen3

GGUF_ARCHITECTURE = "eagle3"

_LAYER = re.compile(r"(model\.)?(midlayer\.|layers\.0\.)?")
_GGUF_NAMES = {"blk.0.attn_norm_2": "hidden_norm", "enc.output_norm": "input_norm"}


class _Settings(Document):
    """The fields of an EAGLE-3 config that are not its decoder layer's."""

    draft_vocab_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None  # these count the layers' outputs, not their inputs
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def taps(self, layers: int) -> tuple[int, ...]:
        outputs = [layer + 1 for layer in self.target_layer_ids or ()]
        inputs = self.eagle_aux_hidden_state_layer_ids or self.aux_hidden_state_layer_ids
        return tuple(inputs or outputs or (2, layers // 2, layers - 3))


def is_eagle3(config: Mapping[str, Any]) -> bool:
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    is_one_layer = "draft_vocab_size" in config and config.get("num_hidden_layers") == 1
    return is_one_layer or "eagle3" in names.lower()


@dataclass(frozen=True)
class Eagle3:
    origin: str  # for messages
    settings: _Settings
    layer: Llama
    tensors: Mapping[str, Weight]  # by their names in the graph
    tokens: Sequence[int]  # of the output layer's rows, or none for the model's whole vocabulary

    @classmethod
    def from_safetensors(
        cls, origin: str, config: Mapping[str, Any], stored: Mapping[str, StoredTensor]
    ) -> Self:
        nested = (config.get(key) for key in ("transformer_layer_config", "eagle_config"))
        flat = dict(config)
        for each in nested:
            flat |= each if isinstance(each, dict) else {}
        tensors, tokens = _renamed(stored), list[int]()
        if (offsets := stored.get("d2t")) and len(offsets.shape) == 1:
            kind = np.int64 if offsets.dtype == "I64" else np.int32
            values = np.resize(offsets.bytes(0, offsets.shape[0]), 8 * offsets.shape[0]).view(kind)
            tokens = [row + int(values[row]) for row in range(offsets.shape[0])]
        family = Qwen3 if f"{PREFIX}self_attn.q_norm.weight" in tensors else Llama
        layer = family.parse({"model_type": GGUF_ARCHITECTURE} | flat, origin)
        return cls(origin, _Settings.parse(flat, origin), layer, tensors, tokens)

    @classmethod
    def from_gguf(cls, file: GgufModel) -> Self:
        keys, stored = file.keys, dict(file.tensors)
        names = {"eagle_aux_hidden_state_layer_ids": "target_layers"}
        names |= {name: name for name in ("norm_before_residual", "norm_before_fc")}
        settings = _Settings.parse(keys.renamed(names), file.origin)
        listed = stored.pop("d2t", None)
        config = keys.renamed(Llama.gguf_keys | {"head_dim": "attention.key_length"}) | {
            "model_type": GGUF_ARCHITECTURE,
            "vocab_size": keys.get("vocab_size", int, 1),
            "rope_theta": keys.get("rope.freq_base", float, 1e4),
            "rope_scaling": gguf.rope_scaling(file),
        }
        layer = Llama.parse(config, file.origin)
        for old, new in _GGUF_NAMES.items():
            if norm := stored.pop(f"{old}.weight", None):
                stored[f"{new}.weight"] = norm
        tokens = listed.integers() if listed else []
        return cls(file.origin, settings, layer, _renamed(layer.weights_from_gguf(stored)), tokens)

    def open(self, model: Llama, fingerprint: str) -> OpenHead:
        taps = self.settings.taps(model.num_hidden_layers)
        if len(taps) < 2 or not all(0 <= tap < model.num_hidden_layers for tap in taps):
            raise InputError(
                f"{self.origin} reads the layers {list(taps)!s:.80}, but the model has "
                f"{model.num_hidden_layers}. Pick the EAGLE-3 head that was made for this model."
            )
        graph = self._graph(model, len(taps))
        return OpenHead(Head(graph, taps, tuple(self.tokens), 1.0, fingerprint), self.tensors)

    def _graph(self, model: Llama, tap_count: int) -> Graph:
        g, settings, layer = Builder(), self.settings, self.layer
        size, epsilon = layer.hidden_size, layer.rms_norm_eps
        taps, own = tap_inputs(g, tap_count, model.hidden_size), g.input("head.own", size)
        if "head.embed_tokens.weight" in self.tensors:
            token = g.embed("head.embed_tokens", model.vocab_size, size)
        else:
            token = g.embed(EMBEDDING, model.vocab_size, model.hidden_size)
        if settings.fc_norm:
            taps = [g.norm(f"head.fc_norm.{i}", tap, epsilon) for i, tap in enumerate(taps)]
        joined = side_by_side(g, "head.taps", taps)
        if settings.norm_before_fc:
            joined = g.norm("head.input_norm", joined, epsilon)
        x = g.add("head.state", own, g.linear("head.fc", joined, size))
        normed = g.norm("head.hidden_norm", x, epsilon)
        pair = g.concat("head.pair", g.norm("head.input_layernorm", token, epsilon), normed)
        q, k, v = layer.qkv(g, "head.self_attn", pair)
        h = g.attention("head.self_attn", q, k, v, layer.head_size, layer.rope)
        h = g.linear("head.self_attn.o_proj", h, size, bias=layer.has_bias("o_proj"))
        x = g.add("head.attended", normed if settings.norm_before_residual else x, h)
        h = g.norm("head.post_attention_layernorm", x, epsilon)
        x = g.add("head.layer", x, layer.mlp(g, "head.mlp", h, layer.intermediate_size))
        normed = g.norm("head.norm", x, epsilon)
        tied_to = None if "head.lm_head.weight" in self.tensors else model.output_module
        rows = len(self.tokens) or model.vocab_size
        logits = g.linear("head.lm_head", normed, rows, tied_to=tied_to)
        return g.finish(logits=logits, logit_states=normed if settings.norm_output else x)


def _renamed(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    return {_LAYER.sub(PREFIX, name, count=1): each for name, each in tensors.items()}
