"""Writes a distill's real shapes with random weights, laid out as the Hub would serve it."""

import itertools
import json
from functools import partial
from pathlib import Path

import ml_dtypes
from safetensors.numpy import save_file

from benchmarks.workspace import made
from finback.hub import dummy
from finback.hub.catalog import CATALOG
from finback.models.registry import read_config


def random_model(name: str) -> Path:
    return made(name, partial(_write, name))


def _write(name: str, folder: Path) -> None:
    entry = CATALOG[name]
    checkpoint = dummy.dummy_checkpoint(entry)
    shapes = read_config(checkpoint).graph().shapes
    weights, index = checkpoint.weights(shapes), {}
    layers = itertools.groupby(shapes, lambda tensor: tensor.split(".")[:3])
    for number, (_, tensors) in enumerate(layers):
        file = f"model-{number:05}.safetensors"
        shard = {t: weights[t].rows(0, shapes[t][0]).astype(ml_dtypes.bfloat16) for t in tensors}
        save_file(shard, folder / file, {"format": "pt"})
        index |= dict.fromkeys(shard, file)

    ids = {"bos_token_id": entry.markers.bos, "eos_token_id": entry.markers.eos}
    architecture = entry.config["model_type"].title() + "ForCausalLM"
    documents = {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": index},
        "config.json": {"architectures": [architecture], "torch_dtype": "bfloat16"}
        | {"tie_word_embeddings": False, **ids, **entry.config},
        "generation_config.json": {"do_sample": True, "temperature": 0.6, "top_p": 0.95, **ids},
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizerFast"}
        | {
            "chat_template": dummy.TEMPLATE,
            **checkpoint.tokenizer.config.model_dump(exclude_none=True),
        },
    }
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document), encoding="utf-8")
    (folder / "tokenizer.json").write_text(checkpoint.tokenizer.definition(), encoding="utf-8")
