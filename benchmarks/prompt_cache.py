"""Times a long prompt's first token, both uncached and after a restart with --prompt-cache."""

import argparse
import tempfile

from benchmarks.workspace import ROOT
from finback import LLM, SamplingParams
from finback.files.text import read_text
from finback.loading.drafting import CORPUS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--tokens", type=int, default=8000)
    arguments, replies = parser.parse_args(), []
    ROOT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        for title in ("Cold", "After a restart"):
            with LLM(arguments.model, prompt_cache=folder) as llm:
                prompt = llm.tokenizer.encode(read_text(CORPUS))[: arguments.tokens]
                replies += llm.generate(
                    [prompt], SamplingParams(seed=0, temperature=0.6, max_tokens=32)
                )
            timings, usage = replies[-1].timings, replies[-1].usage
            print(f"{title}: {timings.time_to_first_token:.2f} s, {usage.cached_tokens:,} cached")
    print("The same text" if replies[0].token_ids == replies[1].token_ids else "The texts differ")


if __name__ == "__main__":
    main()
