"""Times onnxruntime-genai on an int4 folder from its own builder."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from benchmarks.workspace import made, run
from finback import build

BUILDER = "onnxruntime_genai.models.builder"
_CHUNK, _ROOM = 512, 128
_FIRST_TOKEN = """
import sys, onnxruntime_genai as og
config = og.Config(sys.argv[1])
config.overlay(sys.argv[2])
model = og.Model(config)
params = og.GeneratorParams(model)
params.set_search_options(max_length=32)
generator = og.Generator(model, params)
generator.append_tokens(list(range(1000, 1008)))
generator.generate_next_token()
print(generator.get_next_tokens(), flush=True)
"""


def stock_folder(model: Path, name: str = "") -> Path:
    """Builds GenAI's fastest folder: int8 activations, and logits for the last position only."""

    def write(folder: Path) -> None:
        options = ["--extra_options", "accuracy_level=4", "prune_lm_head=true"]
        paths = ["-i", model, "-o", folder, "-c", folder / "cache"]
        run(sys.executable, "-m", BUILDER, *paths, "-p", "int4", "-e", "cpu", *options)

    return made(f"{name or model.name}-genai", write)


def like_stock_folder(name: str) -> Path:
    """Builds the same graph with Finback, for shapes on which GenAI's builder runs out of
    memory."""

    def write(folder: Path) -> None:
        build(name, folder, load_format="dummy", quantizer="rtn", prune_lm_head=True)

    return made(f"{name}-genai", write)


def first_token_command(folder: Path, threads: int) -> list[object]:
    """Returns the command of a minimal GenAI script, which does not even load a tokenizer."""
    return [sys.executable, "-c", _FIRST_TOKEN, folder, _overlay(threads)]


def _overlay(threads: int) -> str:
    session = {"session_options": {"intra_op_num_threads": threads}}
    return json.dumps({"model": {"decoder": session}})


class GenAI:
    name = "onnxruntime-genai"

    def __init__(self, folder: Path, threads: int, deepest: int = 4096) -> None:
        config = og.Config(str(folder))
        config.overlay(_overlay(threads))
        self._model = og.Model(config)
        self._random = np.random.default_rng(0)
        self._deepest, self._deep, self._depth = deepest, None, 0

    def prefill(self, length: int) -> float:
        generator = self._generator((self._deepest if length > _CHUNK else length) + _ROOM)
        start = time.perf_counter()
        generator.append_tokens(self._tokens(length))
        generator.generate_next_token()
        seconds = time.perf_counter() - start
        if length > _CHUNK:
            self._deep, self._depth = generator, length
        return length / seconds

    def decode(self, depth: int, count: int) -> float:
        """Times decoding. A deep context extends the previous one, since its prefill takes
        minutes."""
        if not depth:
            return self.streams(1, count)
        generator = self._deep = self._deep or self._generator(self._deepest + _ROOM)
        generator.rewind_to(min(depth, self._depth))
        for start in range(self._depth, depth, _CHUNK):
            generator.append_tokens(self._tokens(min(_CHUNK, depth - start)))
        self._depth = depth
        return self._steps(generator, 1, count)

    def streams(self, streams: int, count: int) -> float:
        return self._steps(self._generator(count + 3, streams), streams, count)

    def _steps(self, generator: og.Generator, streams: int, count: int) -> float:
        generator.append_tokens(self._tokens(streams))
        generator.generate_next_token()
        start = time.perf_counter()
        for _ in range(count):
            generator.generate_next_token()
        return streams * count / (time.perf_counter() - start)

    def _generator(self, length: int, streams: int = 1) -> og.Generator:
        params = og.GeneratorParams(self._model)
        params.set_search_options(
            max_length=length, min_length=length, batch_size=streams, do_sample=False
        )
        return og.Generator(self._model, params)

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(1000, 30000, count, dtype=np.int32)
