"""Plans an embedding model: an encoder for ONNX Runtime, or a decoder for the engine."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import AliasChoices, Field

from finback.errors import InputError
from finback.files.documents import Count, Document
from finback.formats.base import Checkpoint, Shapes, Weight, Weights
from finback.formats.pooling import Pooling
from finback.graph.footprint import Footprint
from finback.loading.plan import plan
from finback.loading.planned import Planned
from finback.models.base import Config
from finback.models.llama import IDENTITY_HEAD
from finback.models.registry import read_config
from finback.options import LoadOptions
from finback.quant.encoding import FP32, Floats
from finback.runners.plan import Hardware, ModelInfo, Plan

# The other load options are about generating, and a server may have them for its other models.
_OPTIONS = ("precision", "device", "threads", "runner", "max_memory", "kv_cache_memory", "pooling")
_ENCODER_WORKSPACE = 256 << 20


class _Encoder(Document):
    hidden_size: Count = Field(validation_alias=AliasChoices("hidden_size", "n_embd", "dim"))
    max_position_embeddings: Count = Field(
        512, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    origin: str = Field("the original model", validation_alias="_name_or_path")


@dataclass(frozen=True)
class _Identity:
    shape: tuple[int, ...]
    encoding = FP32

    def rows(self, start: int, stop: int) -> Floats:
        return np.eye(stop - start, self.shape[1], start, np.float32)


def plan_any(checkpoint: Checkpoint, options: LoadOptions, hardware: Hardware) -> Planned:
    """Plans a model, whether it generates text or embeds it."""
    if checkpoint.pooling:
        return plan_embedder(checkpoint, options, hardware)
    return Planned(plan(checkpoint, options, hardware), checkpoint)


def plan_embedder(checkpoint: Checkpoint, options: LoadOptions, hardware: Hardware) -> Planned:
    """Plans how an embedding model will run.

    The plan's `context` is the longest text that the model accepts, and its `vocabulary` is the
    width of the vectors.
    """
    if not (pooling := checkpoint.pooling):
        raise InputError(
            f"{checkpoint.name} generates text, and is no embedding model. Try nomic-embed-text."
        )
    pooling = replace(pooling, kind=pooling.kind or options.pooling)
    checkpoint, hardware = replace(checkpoint, pooling=pooling), replace(hardware, processes=1)
    own = LoadOptions(**{name: getattr(options, name) for name in _OPTIONS})
    if pooling.encoder:
        chosen = _plan_encoder(checkpoint, pooling, own, hardware)
    else:
        checkpoint = _with_identity_head(checkpoint, pooling)
        chosen = _plan_decoder(checkpoint, own, hardware)
    limits = (chosen.context, pooling.max_tokens, options.max_model_len)
    return Planned(replace(chosen, context=min(filter(None, limits))), checkpoint)


def _plan_encoder(
    checkpoint: Checkpoint, pooling: Pooling, options: LoadOptions, hardware: Hardware
) -> Plan:
    assert pooling.encoder
    encoder = _Encoder.parse(checkpoint.config, checkpoint.config_origin)
    if not pooling.kind:
        raise InputError(
            f"{checkpoint.name} does not say how it pools. Use {encoder.origin:.100}, or give "
            "--pooling mean or --pooling cls, as its model card advises."
        )
    config = Config.parse(checkpoint.config, checkpoint.config_origin)
    # RoBERTa's and MPNet's configs count two positions that no token uses.
    positions = encoder.max_position_embeddings // 8 * 8
    files = pooling.encoder.parent.glob(f"{pooling.encoder.name}*")
    return Plan(
        model=ModelInfo.of(checkpoint),
        config=config,
        options=options,
        hardware=hardware,
        runner="onnxruntime",
        recipe=None,
        method="none",
        draft=None,
        threads=options.threads or hardware.threads,
        context=positions,
        vocabulary=encoder.hidden_size,
        device="onnxruntime on cpu",
        precision="onnx",
        size=Footprint(sum(file.stat().st_size for file in files), 1, _ENCODER_WORKSPACE),
    )


def _with_identity_head(checkpoint: Checkpoint, pooling: Pooling) -> Checkpoint:
    config = checkpoint.config
    if pooling.kind != "last" or config.get("is_causal") is False:
        raise InputError(
            f"{checkpoint.name} needs bidirectional attention or does not pool by its last token. "
            "Finback runs such a model only if it is an encoder with an ONNX graph."
        )
    return replace(
        checkpoint,
        config={**config, "is_embedder": True},
        open_weights=partial(_decoder_weights, checkpoint),
    )


def _plan_decoder(checkpoint: Checkpoint, options: LoadOptions, hardware: Hardware) -> Plan:
    # Calibration needs the model to generate text, which an embedder cannot do.
    precision = options.precision or (None if checkpoint.precision or hardware.gpu else "int8")
    calibrates = precision in ("int3", "int4", "int5", "int6")
    own = options.updated(
        precision=precision,
        quantizer="search" if calibrates else None,
        method="none",
        enable_prefix_caching=False,
    )
    width = read_config(checkpoint).graph().outputs["logits"].width
    return replace(plan(checkpoint, own, hardware), vocabulary=width)


def _decoder_weights(checkpoint: Checkpoint, wanted: Shapes) -> Weights:
    """Opens the weights of a decoder that is used as an embedding model.

    An identity matrix is added as the output layer. Names get the prefix `model.` where they lack
    it, as they do in a model that was saved without its lm_head.
    """
    weights, head = checkpoint.open_weights(wanted), f"{IDENTITY_HEAD}.weight"
    tensors: dict[str, Weight] = {
        f"model.{name}" if f"model.{name}" in wanted else name: weight
        for name, weight in weights.tensors.items()
    }
    return replace(weights, tensors=tensors | {head: _Identity(wanted[head])})
