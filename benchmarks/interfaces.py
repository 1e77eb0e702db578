"""Times the same work through each interface and option, on a short and a long input.

The model is SmolLM2-135M, which is so fast that any overhead in Finback shows.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.serve import running
from benchmarks.turns import ratio, take_turns
from benchmarks.workspace import ROOT, run
from finback import LLM, SamplingParams
from finback.loading.drafting import CORPUS

MODEL = "smollm2-135m"
FINBACK = [sys.executable, "-m", "finback"]
# Drafts and cached prompts would make a turn depend on the text, and on the turns before.
OPTIONS = {"method": "none", "enable_prefix_caching": False}
FLAGS = ["--method", "none", "--no-enable-prefix-caching"]
SIZES = {"short": (400, 100), "long": (4000, 1000)}  # characters of prompt, and tokens of reply
LINES = {"type": "array", "items": {"type": "string", "maxLength": 80}, "minItems": 2000}
VARIANTS = {
    "Penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "`no_repeat_ngram_size`": {"no_repeat_ngram_size": 4},
    "`json_schema`": {"json_schema": LINES, "ignore_eos": False},
    "`regex`": {"regex": "([A-Za-z ,]{1,80}\\.){2000}", "ignore_eos": False},
    "`logprobs`": {"logprobs": 5},
}
# Each protocol's route, its field for the chat, and how it asks for so many tokens.
PROTOCOLS = {
    "/v1/chat/completions": ("messages", lambda n: {"max_tokens": n}),
    "/v1/responses": ("input", lambda n: {"max_output_tokens": n}),
    "/v1/messages": ("messages", lambda n: {"max_tokens": n}),
    "/api/chat": ("messages", lambda n: {"options": {"num_predict": n}}),
}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_python(llm: LLM, chat: list[dict[str, str]], tokens: int, **more: object) -> None:
    params = SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "temperature": 0.6} | more)
    assert len(llm.chat(chat, params).token_ids) == tokens


def over_http(url: str, route: str, chat: list[dict[str, str]], tokens: int) -> None:
    field, length = PROTOCOLS[route]
    body = {"model": MODEL, field: chat, "stream": True, "temperature": 0} | length(tokens)
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + route, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        said = response.read()
    assert any(word in said for word in (b'"length"', b'"max_tokens"', b'"max_output_tokens"'))


def endless_chat(characters: int) -> list[dict[str, str]]:
    """Returns a chat whose greedy reply never ends, since only OpenAI's protocol can ignore EOS."""
    text = CORPUS.read_text(encoding="utf-8")[:characters]
    counting = ", ".join(map(str, range(1, 40)))
    return [{"role": "user", "content": f"{text}\n\nGo on counting to 5000: {counting},"}]


def replies(llm: LLM, url: str, rounds: int) -> None:
    columns = []
    for title, (characters, tokens) in SIZES.items():
        plain = partial(in_python, llm, chat := endless_chat(characters), tokens)
        works = {"`LLM.chat`": plain, "The same again, as a control": plain}
        works |= {name: partial(plain, **more) for name, more in VARIANTS.items()}
        works |= {f"`{r}`": partial(over_http, url, r, chat, tokens) for r in PROTOCOLS}
        times = take_turns(title, {name: partial(seconds, w) for name, w in works.items()}, rounds)
        usual = times["`LLM.chat`"]
        columns.append({name: f"{ratio(own, usual):.2f}x" for name, own in times.items()})
        columns[-1]["`LLM.chat`"] = f"{statistics.median(usual):.2f} s"
    print(f"| Time for a reply | {' | '.join(SIZES)} |\n|---|---|---|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


def commands(llm: LLM, folder: Path) -> None:
    first_token = partial(run, *FINBACK, "run", MODEL, "Hello", "--max-tokens", 1, "--no-stdin")
    os.environ["FINBACK_HOME"] = str(folder / "home")
    first, *later = (seconds(first_token) for _ in range(6))
    print(
        f"\n`run` to the first token: {first:.2f} s at first, then {statistics.median(later):.2f} s"
    )
    for count in (50, 500):
        chats = [f"Name {n} things that are green." for n in range(count)]
        (file := folder / f"{count}.txt").write_text("\n".join(chats), encoding="utf-8")
        command = "run", MODEL, "--prompts", file, "--results", file.with_suffix(".jsonl")
        shell = seconds(partial(run, *FINBACK, *command, *FLAGS, "--max-tokens", 16))
        prompts = [llm.prompter.prompt(chat).tokens for chat in chats]
        python = seconds(partial(llm.generate, prompts, SamplingParams(max_tokens=16)))
        print(f"`--prompts` with {count} rows: {shell:.2f} s, and `LLM.generate` {python:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    ROOT.mkdir(parents=True, exist_ok=True)
    # As when it is installed, the source is not compiled again on every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with LLM(MODEL, **OPTIONS) as llm, tempfile.TemporaryDirectory(dir=ROOT) as folder:
        with running(*FINBACK, "serve", MODEL, *FLAGS) as url:
            replies(llm, url, rounds)
        commands(llm, Path(folder))


if __name__ == "__main__":
    main()
