"""What each quantiser costs a real model: natively, in a built folder, and beside llama.cpp."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.gguf_files import converted
from benchmarks.llama_cpp_build import bindings
from benchmarks.workspace import ROOT
from finback import LLM, SamplingParams, build
from finback.evals.quality import score
from finback.hub.locate import resolve

SMALL, THINKER = "smollm2-135m", "smollm3-3b"
WINDOWS, WINDOW = 4, 512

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


def in_llama_cpp(model: str, quantization: str) -> Logits:
    """Through its own converter, quantiser and Python bindings."""
    file = converted(model, resolve(model).cached(None).root, quantization)
    llama = bindings().Llama(str(file), n_ctx=WINDOW, logits_all=True, verbose=False)

    def logits(tokens: list[int]) -> np.ndarray:
        llama.reset()
        llama.eval(tokens)
        return llama.scores[: len(tokens)].copy()

    return logits


def worked_problems(llm: LLM, problems: list[dict[str, str]]) -> list[list[int]]:
    text = "\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems[:40])
    return np.reshape(llm.tokenizer.encode(text)[: WINDOWS * WINDOW], (WINDOWS, WINDOW)).tolist()


def own_thoughts(llm: LLM, problems: list[dict[str, str]]) -> list[list[int]]:
    """Each window is a question, and the beginning of the unquantised model's reply to it."""
    # Without the template's long system prompt, which would be half of each window.
    system = {"role": "system", "content": "Think step by step."}
    chats = ([system, {"role": "user", "content": p["question"]}] for p in problems[:WINDOWS])
    prompts = [llm.prompter.prompt(chat).tokens for chat in chats]
    replies = llm.generate(prompts, SamplingParams(seed=0, max_length=WINDOW))
    return [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", choices=[SMALL, THINKER], default=SMALL)
    parser.add_argument("--calibration", help="text for gptq; by default the model writes its own")
    parser.add_argument("--quick", action="store_true", help="only the default int4 and llama.cpp")
    arguments = parser.parse_args()
    model, lines = arguments.model, arguments.gsm8k.read_text(encoding="utf-8").splitlines()
    precision, text = ("fp32", worked_problems) if model == SMALL else ("bf16", own_thoughts)
    with LLM(model, precision=precision) as reference:
        windows = text(reference, list(map(json.loads, lines)))
        exact = [reference.logits(window) for window in windows]

    def row(name: str, logits: Iterable[np.ndarray]) -> None:
        scores = score(zip(windows, exact, logits, strict=True))
        figures = f"{scores.mean_kl:.4f} | {scores.same_top_token:.1%} | {scores.perplexity:.2f}"
        print(f"| {name} | {figures} |", flush=True)

    def native(name: str, **options: str | None) -> None:
        with LLM(model, **options) as llm:
            row(name, map(llm.logits, windows))

    print(f"{model}, {sum(map(len, windows)):,} tokens\n")
    print("| | Mean KL | Same top token | Perplexity |\n|---|---|---|---|")
    row(precision, exact)
    for quantization in ("Q4_0", "Q4_K_M"):
        row(f"llama.cpp {quantization}", map(in_llama_cpp(model, quantization), windows))
    if arguments.quick:
        native("int4 search")
        return
    native("int8", precision="int8")
    for quantizer in ("rtn", "search", "gptq"):
        options = {"quantizer": quantizer}
        options["calibration"] = arguments.calibration if quantizer == "gptq" else None
        native(f"int4 {quantizer}", **options)
        with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
            folder = build(model, Path(scratch, "out"), **options)
            row(f"int4 {quantizer}, in ONNX Runtime", map(in_onnxruntime(folder), windows))


if __name__ == "__main__":
    main()
