"""lm_eval's own command against a real server, and `finback eval gsm8k` beside it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from support import oracle, shared, tiny
from support.server import serve
from support.shell import finback

from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import set_exam

TASKS = Path(find_spec("lm_eval").origin).parent / "tasks"
AS_IN_DEPLOYMENT = "num_concurrent=64,tokenized_requests=False,tokenizer_backend=None"


def lm_eval(folder, server, task, files, model_args, *flags):
    """The task's results, and its samples in the file's order."""
    task = task | {"task": "local", "tag": [], "dataset_path": "json", "dataset_name": None}
    task["dataset_kwargs"] = {"data_files": {split: str(file) for split, file in files.items()}}
    tiny.write_json(folder / "local.yaml", task)
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args"]
    command += [f"model=served,base_url={server.url}/v1/completions,max_retries=1,{model_args}"]
    command += ["--tasks", folder / "local.yaml", "--log_samples", "--output_path", folder, *flags]
    offline = {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(
        [*map(str, command)], env=os.environ | offline, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    [results], [samples] = (folder.glob(f"served/{kind}_*") for kind in ("results", "samples"))
    rows = sorted(json_lines(samples), key=lambda sample: sample["doc_id"])
    return json.loads(results.read_bytes())["results"]["local"], rows


def json_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def gsm8k_both_ways(folder, model, rows, *load_flags):
    """Checks that both tools agree, and returns our report, the replies and the prompts."""
    files = {
        "test": shared.path("gsm8k/test.jsonl"),
        "train": shared.path("gsm8k/train-1000.jsonl"),
    }
    flags = ["--data", files["test"], "--examples", files["train"], "--limit", rows, "--json"]

    def ours(name, *solver):
        report = json.loads(
            finback("eval", "gsm8k", *solver, *flags, "--resume", folder / name).stdout
        )
        replies = sorted(json_lines(folder / name)[1:], key=lambda reply: reply["index"])
        return report, [reply["text"] for reply in replies]

    with serve(model, "--served-model-name", "served", *load_flags) as server:
        task = {"include": str(TASKS / "gsm8k/gsm8k.yaml")}
        results, samples = lm_eval(folder, server, task, files, AS_IN_DEPLOYMENT, "--limit", rows)
        over_http = ours("http.jsonl", "--base-url", server.url)
    samples = [sample for sample in samples if sample["filter"] == "strict-match"]

    exam = set_exam(EvalOptions(data=str(files["test"]), examples=str(files["train"])))
    assert exam.prompts[:rows] == [sample["arguments"]["gen_args_0"]["arg_0"] for sample in samples]
    for report, replies in (over_http, ours("here.jsonl", model, *load_flags)):
        assert replies == [sample["resps"][0][0] for sample in samples]
        for name, theirs in (("strict", "strict-match"), ("flexible", "flexible-extract")):
            wanted = [results[f"exact_match{figure},{theirs}"] for figure in ("", "_stderr")]
            assert [report[name]["accuracy"], report[name]["stderr"]] == pytest.approx(wanted)
    return *over_http, exam.prompts[:rows]


@pytest.mark.slow
def test_gsm8k_gets_the_same_prompts_replies_and_scores(script, tmp_path):
    # Whatever it is asked, the model says this. Of the first 70 answers, three are 18 and one is
    # 70000; 3 and 20 are among them too, for a scorer that takes the wrong number or overruns.
    said = [" 20 eggs\n#### 18.", "\n#### 20\nThat is $70,", "000.\n\nQues", "tion: 3"]
    report, replies, _ = gsm8k_both_ways(tmp_path, script([], said), 70)
    assert set(replies) == {" 20 eggs\n#### 18.\n#### 20\nThat is $70,000.\n\n"}
    assert (report["strict"]["correct"], report["flexible"]["correct"]) == (3, 1)


@pytest.mark.slow
def test_gsm8k_agrees_on_real_weights(smollm, tmp_path):
    _, replies, prompts = gsm8k_both_ways(tmp_path, smollm, 4, "-p", "fp32")
    words = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = oracle.greedy(smollm, words.encode(prompt).ids, len(words.encode(reply)) + 4)
        text = words.decode(tokens, skip_special_tokens=False)
        assert reply == text.partition("Question:")[0].partition("<|im_end|>")[0]
    assert any(replies)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["auto", "huggingface"])  # auto takes the server's
def test_loglikelihoods_are_those_of_transformers(tiny_model, tmp_path, tokenizer):
    model = tiny_model("qwen2-even")
    words = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))

    def encode(text):
        return words.encode(text, add_special_tokens=False).ids

    # One choice is the model's own next token, so that some continuations are greedy.
    docs = []
    for row in json_lines(shared.path("gsm8k/test.jsonl"))[:8]:
        context = row["question"][:150].rstrip()
        own = words.decode(oracle.greedy(model, encode(context), 1))
        docs.append({"context": context, "choices": [own or "?", " " + row["answer"][:40], " no"]})
    file = tmp_path / "docs.jsonl"
    file.write_text("".join(json.dumps(doc) + "\n" for doc in docs), encoding="utf-8")
    task = {"output_type": "multiple_choice", "test_split": "test", "target_delimiter": ""}
    task |= {"doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": 0}
    task["metric_list"] = [{"metric": "acc"}]

    with serve(model, "--served-model-name", "served", "-p", "fp32") as server:
        arguments = f"tokenizer_backend={tokenizer},tokenizer={model},num_concurrent=8"
        _, samples = lm_eval(tmp_path, server, task, {"test": file}, arguments)

    greedy = []
    for doc, sample in zip(docs, samples, strict=True):
        start = len(encode(doc["context"]))
        for choice, (total, is_greedy) in zip(
            doc["choices"], sample["filtered_resps"], strict=True
        ):
            tokens = encode(doc["context"] + choice)
            rows = oracle.log_softmax(oracle.logits(model, tokens))[start - 1 : -1]
            wanted = sum(row[token] for row, token in zip(rows, tokens[start:], strict=True))
            assert float(total) == pytest.approx(wanted, abs=1e-3)
            greedy.append(rows.argmax(-1).tolist() == tokens[start:])
            assert str(is_greedy) == str(greedy[-1])
    assert set(greedy) == {True, False}
