"""onnxruntime-genai, on its own builder's int4 folder."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from benchmarks.workspace import made, run

BUILDER = "onnxruntime_genai.models.builder"


def stock_folder(model: Path) -> Path:
    """With int8 activations, and logits for the last position only: its fastest form."""

    def build(folder: Path) -> None:
        options = ["--extra_options", "accuracy_level=4", "prune_lm_head=true"]
        paths = ["-i", model, "-o", folder, "-c", folder / "cache"]
        run(sys.executable, "-m", BUILDER, *paths, "-p", "int4", "-e", "cpu", *options)

    return made(f"{model.name}-genai", build)


class GenAI:
    name = "onnxruntime-genai"

    def __init__(self, folder: Path, threads: int) -> None:
        config = og.Config(str(folder))
        session = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        self._model = og.Model(config)
        self._random = np.random.default_rng(0)
        self._at_depth: dict[int, og.Generator] = {}

    def prefill(self, length: int) -> float:
        generator = self._generator(length + 1)
        start = time.perf_counter()
        generator.append_tokens(self._tokens(length))
        generator.generate_next_token()
        return length / (time.perf_counter() - start)

    def decode(self, depth: int, count: int) -> float:
        if depth in self._at_depth:
            self._at_depth[depth].rewind_to(depth)
        else:
            self._at_depth[depth] = self._generator(depth + count + 3)
            for start in range(0, depth, 512):
                self._at_depth[depth].append_tokens(self._tokens(min(512, depth - start)))
        generator = self._at_depth[depth]
        generator.append_tokens(self._tokens(1))
        generator.generate_next_token()
        start = time.perf_counter()
        for _ in range(count):
            generator.generate_next_token()
        return count / (time.perf_counter() - start)

    def _generator(self, length: int) -> og.Generator:
        params = og.GeneratorParams(self._model)
        params.set_search_options(max_length=length, min_length=length, do_sample=False)
        return og.Generator(self._model, params)

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(1000, 30000, count, dtype=np.int32)
