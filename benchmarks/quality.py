"""Measures each quantiser's quality loss on a real model: natively, in ONNX, and in llama.cpp."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnxruntime

from benchmarks.gguf_files import converted
from benchmarks.llama_cpp_build import bindings
from benchmarks.workspace import ROOT, made
from finback import LLM, SamplingParams, build
from finback.bench import SAMPLE
from finback.evals.quality import score
from finback.hub.locate import resolve

SMALL, MEDIUM, THINKER = "smollm2-135m", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "smollm3-3b"
ROWS = ["Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "int3", "int4", "int5", "int6", "int8"]
ROWS += ["int4-rtn", "int4-search", "int4-gptq"]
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


def read_per_token(file: Path) -> int:
    """Returns the bytes read for each token. The embedding counts only if it is the output
    layer."""
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors}
    return sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)


def in_llama_cpp(file: Path) -> Logits:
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
    """Returns windows that each hold a question and the start of the unquantised model's reply."""
    # Without the template's long system prompt, which would be half of each window.
    system = {"role": "system", "content": "Think step by step."}
    chats = ([system, {"role": "user", "content": p["question"]}] for p in problems[:WINDOWS])
    prompts = [llm.prompter.prompt(chat).tokens for chat in chats]
    replies = llm.generate(prompts, SamplingParams(seed=0, max_length=WINDOW))
    return [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]


def general_text(llm: LLM, _: object) -> list[list[int]]:
    return llm.model.read_windows(SAMPLE, WINDOWS * WINDOW)


def reference(model: str, gsm8k: Path) -> Path:
    """Returns a cached folder with the windows of tokens and their exact logits."""

    def make(folder: Path) -> None:
        text = {SMALL: worked_problems, MEDIUM: general_text, THINKER: own_thoughts}[model]
        problems = list(map(json.loads, gsm8k.read_text(encoding="utf-8").splitlines()))
        with LLM(model, precision="fp32" if model == SMALL else "bf16") as llm:
            windows = text(llm, problems)
            for index, window in enumerate(windows):
                np.save(folder / f"{index}.npy", llm.logits(window))
        (folder / "windows.json").write_text(json.dumps(windows), encoding="utf-8")

    return made(f"{Path(model).name}-exact-logits", make)


@contextmanager
def opened(model: str, row: str, calibration: dict[str, Any]) -> Iterator[tuple[Logits, int]]:
    """Opens the model that a row names, and yields its logits function and bytes read per token."""
    if row.startswith("Q"):  # through llama.cpp's own converter, quantiser and Python bindings
        file = converted(Path(model).name, resolve(model).cached(None).root, row)
        yield in_llama_cpp(file), read_per_token(file)
        return
    precision, _, quantizer = row.removeprefix("onnx-").partition("-")
    options = {"precision": precision, "quantizer": quantizer or None}
    options |= calibration if quantizer == "gptq" else {}
    if row.startswith("onnx-"):
        with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
            yield in_onnxruntime(build(model, Path(scratch, "out"), **options)), 0
    else:
        with LLM(model, **options) as llm:
            yield llm.logits, llm.plan.size.weights


def draw(results: dict[str, dict[str, list[float]]], file: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(results), figsize=(5 * len(results), 3.8), squeeze=False)
    for axes, (model, rows) in zip(panels[0], results.items(), strict=True):
        for label, pattern in (("llama.cpp", r"Q\d_K.*"), ("Finback", r"int[3-6]")):
            points = sorted((*rows[row], row) for row in rows if re.fullmatch(pattern, row))
            axes.semilogy([p[0] for p in points], [p[1] for p in points], "o-", label=label)
            for size, loss, row in points:
                offset = (5, 3) if label == "llama.cpp" else (-24, -9)
                axes.annotate(row, (size, loss), offset, textcoords="offset points", size=8)
        axes.set(title=Path(model).name, xlabel="GB read for a token", ylabel="Mean KL")
        axes.margins(0.15, 0.1)
        axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, bbox_inches="tight", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", choices=[SMALL, MEDIUM, THINKER], default=SMALL)
    parser.add_argument("--rows", nargs="*", default=ROWS, help="onnx-int4 is a built folder")
    parser.add_argument("--calibration", help="text for gptq; by default the model writes its own")
    parser.add_argument("--calibration-tokens", type=int)
    parser.add_argument("--chart", type=Path, help="where to draw each row's latest result")
    arguments = parser.parse_args()
    model, folder = arguments.model, reference(arguments.model, arguments.gsm8k)
    windows = json.loads((folder / "windows.json").read_text(encoding="utf-8"))
    exact = [np.load(folder / f"{index}.npy", "r") for index in range(len(windows))]
    calibration = {key: v for key, v in vars(arguments).items() if key.startswith("calibration")}

    print(f"{model}, {sum(map(len, windows)):,} tokens\n")
    # No model is trained to predict its prompts, so the thinker is scored from <think> on.
    thinks = LLM(model, lazy=True).tokenizer.marker_ids.get("<think>")
    starts = [window.index(thinks) if thinks in window else 0 for window in windows]
    print("| | GB a token | Mean KL | Same top token | With the prompts |\n|---|---|---|---|---|")
    for row in arguments.rows:
        with opened(model, row, calibration) as (logits, size):
            parts = list(zip(windows, exact, map(logits, windows), strict=True))
        scores = score([x[start:] for x in part] for part, start in zip(parts, starts, strict=True))
        whole = f"{score(parts).mean_kl:.4f}" if any(starts) else ""
        figures = f"{scores.mean_kl:.4f} | {scores.same_top_token:.1%} | {whole}"
        print(f"| {row} | {f'{size / 1e9:.3f}' if size else ''} | {figures} |", flush=True)
        (folder / f"{row}.result").write_text(f"[{size / 1e9}, {scores.mean_kl}]", encoding="utf-8")
    if arguments.chart:
        files = {m: ROOT.glob(f"{Path(m).name}-exact-logits/*.result") for m in (THINKER, MEDIUM)}
        found = {m: {f.stem: json.loads(f.read_bytes()) for f in own} for m, own in files.items()}
        draw({name: rows for name, rows in found.items() if rows}, arguments.chart)


if __name__ == "__main__":
    main()
