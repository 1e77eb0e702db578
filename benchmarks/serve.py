"""Times concurrent streams in turns: `finback serve`, llama-server and the engine without HTTP."""

import argparse
import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gguf_files import quantized
from benchmarks.llama_cpp import settings_file
from benchmarks.llama_cpp_build import tool
from benchmarks.random_model import random_model
from benchmarks.turns import ratio, spread
from benchmarks.workspace import ROOT, say
from finback import LLM, SamplingParams, machine
from finback.bench.serving.bench import bench
from finback.bench.serving.options import Load, Reporting, Target
from finback.bench.serving.vocabulary import LocalVocabulary
from finback.bench.serving.workload import make_jobs
from finback.bench.speed import memory_bandwidth

SERVED, ENGINE, LLAMA = "finback serve", "Finback without HTTP", "llama-server Q4_0"

# What bears on llama-server's speed on a CPU. The search starts from the first of each pair.
SWITCHES = [
    ("--flash-attn on", "--flash-attn off"),
    ("--no-kv-unified", "--kv-unified"),
    ("--repack", "--no-repack"),
]

Result = dict[str, Any]
Server = AbstractContextManager[str]


@contextmanager
def running(*command: object) -> Iterator[str]:
    """Starts a server on a free port, and gives its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, url = [*map(str, command), "--port", str(port)], f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    direct.open(f"{url}/health", timeout=5).close()
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(
                    f"{' '.join(words)} failed:\n{log.read()[-2000:].decode(errors='replace')}"
                )
            yield url
        finally:
            server.kill()


def finback_serve(model: Path, threads: int, load: Load) -> Server:
    flags = ["--threads", threads, "--max-num-seqs", load.num_prompts, "--no-enable-prefix-caching"]
    return running(sys.executable, "-m", "finback", "serve", model, *flags, "--method=none")


def llama_server(model: Path, threads: int, load: Load, settings: str) -> Server:
    slots, each = load.num_prompts, load.random_input_len + load.random_output_len + 8
    flags = ["--threads", threads, "--parallel", slots, "--ctx-size", slots * each]
    flags += ["--no-cache-prompt", "--cache-ram", 0, "--no-ui", "--offline"]
    flags += ["--top-k", 1]  # the requests are greedy, so its sampler need keep no more
    file = quantized(model, "Q4_0")
    return running(tool("llama-server"), "--model", file, *flags, *settings.split())


def over_http(url: str, model: Path, load: Load, timeout: float = 3600) -> Result:
    async def only_run() -> Result:
        target = Target(base_url=url, timeout=timeout)
        [run] = [run async for run in bench(str(model), None, target, load, Reporting())]
        return run.result

    return asyncio.run(only_run())


def in_process(llm: LLM, model: Path, load: Load) -> Result:
    """Times the engine without HTTP, on the same prompts that the client sends."""
    jobs = asyncio.run(make_jobs(load, LocalVocabulary(str(model))))
    params = SamplingParams(max_tokens=load.random_output_len, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    replies = llm.generate([job.prompt for job in jobs], params)
    seconds = time.perf_counter() - start
    tokens = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "total_output_tokens": tokens,
        "total_cached_tokens": sum(reply.usage.cached_tokens for reply in replies),
        "output_throughput": tokens / seconds,
    }


def checked(result: Result, load: Load) -> Result:
    """Returns the result, or exits if any output tokens are missing or any prompt was cached."""
    wanted, made = load.num_prompts * load.random_output_len, result["total_output_tokens"]
    if made != wanted or result["total_cached_tokens"]:
        sys.exit(f"{wanted} output tokens were wanted, and none cached, but: {result}")
    return result


def warm_up(load: Load) -> Load:
    return replace(load, random_input_len=min(8, load.random_input_len), random_output_len=4)


def fastest_settings(model: Path, threads: int, load: Load) -> str:
    """Finds llama-server's fastest settings once per machine, trying each switch on short
    replies."""
    load = replace(load, random_output_len=max(1, load.random_output_len // 4))
    work = f"{load.num_prompts} streams, {load.random_input_len} in, {load.random_output_len} out"
    file = settings_file(model.name, threads, "server")
    known = json.loads(file.read_bytes()) if file.exists() else {}

    def seconds(settings: str, to_beat: float) -> float:
        with llama_server(model, threads, load, settings) as url:
            over_http(url, model, warm_up(load))
            result = over_http(url, model, load, timeout=to_beat)
        causes = result["failures"]
        if causes and all(cause.startswith("No whole reply") for cause in causes):
            say(f"llama-server {settings}: slower")
            return float("inf")
        say(f"llama-server {settings}: {checked(result, load)['output_throughput']:.1f} tokens/s")
        return result["duration"]

    if work not in known:
        best = " ".join(first for first, _ in SWITCHES)
        least = seconds(best, 1e6)
        for first, other in SWITCHES:
            trial = best.replace(first, other)
            least, best = min((least, best), (seconds(trial, least), trial))
        known[work] = best
        file.write_text(json.dumps(known), encoding="utf-8")
    return known[work]


def compare(model: Path, threads: int, load: Load, settings: str, rounds: int) -> None:
    results, bandwidths = defaultdict(list), []
    with ExitStack() as stack:
        same = {"threads": threads, "max_num_seqs": load.num_prompts, "method": "none"}
        llm = stack.enter_context(LLM(model, **same, enable_prefix_caching=False))
        ours = stack.enter_context(finback_serve(model, threads, load))
        theirs = stack.enter_context(llama_server(model, threads, load, settings))
        engines = {
            SERVED: partial(over_http, ours, model),
            LLAMA: partial(over_http, theirs, model),
            ENGINE: partial(in_process, llm, model),
        }
        for turn, (name, engine) in itertools.product(range(rounds), engines.items()):
            engine(warm_up(load))
            results[name].append(checked(engine(replace(load, seed=turn)), load))
            say(f"Turn {turn + 1}, {name}: {results[name][-1]['output_throughput']:.1f} tokens/s")
            bandwidths.append(memory_bandwidth(threads) / 1e9)

    print(f"{machine.cpu_name()}, {machine.instruction_set()}, {threads} threads, drafting off")
    print(f"Memory bandwidth in GB/s: {spread(bandwidths)}\n")
    print_results(results)
    print(f"\nllama-server ran with `{settings}`")


def print_results(results: dict[str, list[Result]]) -> None:
    rates = {name: [turn["output_throughput"] for turn in own] for name, own in results.items()}
    print(f"| | Output tokens/s | Median TTFT, ms | Median TPOT, ms | `{SERVED}` over it |")
    print("|---" * 5 + "|")
    for name, turns in results.items():
        keys = ("output_throughput", "median_ttft_ms", "median_tpot_ms")
        cells = [spread([turn[key] for turn in turns]) if turns[0].get(key) else "" for key in keys]
        print(f"| {name} | {' | '.join(cells)} | {ratio(rates[SERVED], rates[name]):.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="r1-1.5b", help="the short name whose shapes to run")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--llama-settings", help="its flags, in place of a search for the fastest")
    arguments = parser.parse_args()
    model, threads = random_model(arguments.model), arguments.threads
    load = Load(
        num_prompts=arguments.streams,
        random_input_len=arguments.input_len,
        random_output_len=arguments.output_len,
        ignore_eos=True,
        num_warmups=0,
    )
    settings = arguments.llama_settings or fastest_settings(model, threads, load)
    with tempfile.TemporaryDirectory(dir=ROOT) as home:
        os.environ["FINBACK_HOME"] = home
        compare(model, threads, load, settings, arguments.rounds)


if __name__ == "__main__":
    main()
