"""Runs ONNX folders in the unmodified onnxruntime and onnxruntime-genai, as references."""

import contextlib
import io
import json
import runpy
import sys
import warnings
from unittest import mock

import numpy as np


def stock_build(source, folder, precision="int4", provider="cpu", *extra):
    paths = ["-i", source, "-o", folder, "-c", folder.parent / "builder-cache"]
    words = [
        *paths,
        "-p",
        precision,
        "-e",
        provider,
        *(["--extra_options", *extra] if extra else []),
    ]
    with (
        mock.patch.object(sys, "argv", ["builder", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return folder


def generator(folder, **search):
    """Returns a GenAI generator on the CPU, whatever device the folder was built for."""
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.clear_providers()
    model = og.Model(config)
    params = og.GeneratorParams(model)
    params.set_search_options(**{"do_sample": False} | search)
    return og.Generator(model, params)


def greedy(folder, prompt, count):
    """The tokens, and the logits from which each was chosen."""
    most = min(1024, _settings(folder)["context_length"])
    running = generator(folder, max_length=most, min_length=most)
    running.append_tokens(np.array(prompt, np.int32))
    tokens, rows = [], []
    for _ in range(count):
        rows.append(np.array(running.get_logits()).ravel())
        running.generate_next_token()
        tokens.append(int(running.get_next_tokens()[0]))
    return tokens, np.stack(rows)


def outputs(graph, tokens):
    """Runs a decoder graph once in plain onnxruntime, and returns its outputs by name."""
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    feeds = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}
    feeds["position_ids"] = [range(len(tokens))]
    types = {"tensor(int64)": np.int64, "tensor(float)": np.float32, "tensor(float16)": np.float16}
    inputs = {}
    for each in session.get_inputs():
        if each.name not in feeds:
            size = (
                each.shape[3]
                if isinstance(each.shape[3], int)
                else _settings(graph.parent)["decoder"]["head_size"]
            )
            feeds[each.name] = np.zeros((1, each.shape[1], 0, size))
        inputs[each.name] = np.array(feeds[each.name], types[each.type])
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def logits(graph, tokens):
    return outputs(graph, tokens)["logits"][0].astype(np.float32)


def _settings(folder):
    return json.loads((folder / "genai_config.json").read_bytes())["model"]
