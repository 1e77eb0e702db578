"""What each quantiser costs SmolLM2-135M: natively, in a built folder, and beside llama.cpp."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.gguf_files import converted
from benchmarks.llama_cpp_build import bindings
from benchmarks.workspace import ROOT
from finback import LLM, build
from finback.checkpoint.locate import resolve
from finback.measure.quality import score

MODEL = "smollm2-135m"

Logits = Callable[[list[int]], np.ndarray]


def in_onnxruntime(folder: Path) -> Logits:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
    empty = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in pasts}

    def logits(tokens: list[int]) -> np.ndarray:
        ids = np.array([tokens], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
        return session.run(["logits"], feeds)[0][0]

    return logits


def in_llama_cpp(source: Path) -> Logits:
    """Through its own converter, quantiser and Python bindings."""
    file = converted(MODEL, source, "Q4_0")
    llama = bindings().Llama(str(file), n_ctx=512, logits_all=True, verbose=False)

    def logits(tokens: list[int]) -> np.ndarray:
        llama.reset()
        llama.eval(tokens)
        return llama.scores[: len(tokens)].copy()

    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--calibration", help="text for gptq; by default the model writes its own")
    arguments = parser.parse_args()
    problems = map(json.loads, arguments.gsm8k.read_text(encoding="utf-8").splitlines()[:40])
    text = "\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems)
    reference = LLM(MODEL, precision="fp32")
    windows = np.reshape(reference.tokenizer.encode(text)[:2048], (4, 512)).tolist()
    exact = [reference.logits(window) for window in windows]

    def row(name: str, logits: Logits) -> None:
        scores = score(zip(windows, exact, map(logits, windows), strict=True))
        figures = f"{scores.mean_kl:.4f} | {scores.same_top_token:.1%} | {scores.perplexity:.2f}"
        print(f"| {name} | {figures} |", flush=True)

    print("| | Mean KL | Same top token | Perplexity |\n|---|---|---|---|")
    row("fp32", reference.logits)
    row("int8", LLM(MODEL, precision="int8").logits)
    row("llama.cpp Q4_0", in_llama_cpp(resolve(MODEL).cached(None).root))
    for quantizer in ("rtn", "search", "gptq"):
        options = {"quantizer": quantizer}
        options["calibration"] = arguments.calibration if quantizer == "gptq" else None
        row(f"int4 {quantizer}", LLM(MODEL, **options).logits)
        with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
            folder = build(MODEL, Path(scratch, "out"), **options)
            row(f"int4 {quantizer}, in ONNX Runtime", in_onnxruntime(folder))


if __name__ == "__main__":
    main()
