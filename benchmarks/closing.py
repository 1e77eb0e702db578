"""Compares phrases for closing a thought that a budget cuts short, on the same thoughts."""

import argparse
import re
from pathlib import Path

from finback import LLM, SamplingParams
from finback.chat.formats.registry import DEFAULT_FORMAT
from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import set_exam
from finback.evals.gsm8k.scoring import mark_chat
from finback.generation.guide import CLOSING_PHRASE

PHRASES = [
    "",
    "\n\nI have thought enough, and will now write the solution.",
    CLOSING_PHRASE,
]
# The voice of a thought, which an answer should not have.
_MUSING = re.compile(r"\b(Wait|Hmm|[Ll]et me (check|verify|double|think|make sure|see))\b")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl, so that tests stay unseen")
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--budget", type=int, default=128)
    arguments = parser.parse_args()
    exam, count = set_exam(EvalOptions(data=str(arguments.gsm8k), chat=True)), arguments.questions
    llm = LLM(arguments.model, kv_cache_memory=6 << 30)  # which keeps every thought cached
    encode = llm.tokenizer.encode
    prompts = [llm.prompter.prompt(question).tokens for question in exam.prompts[:count]]
    thoughts = llm.generate(prompts, SamplingParams(seed=0, max_tokens=arguments.budget))
    no_tags = {encode(tag)[0]: -100 for tag in (DEFAULT_FORMAT.think, DEFAULT_FORMAT.end_think)}
    params = SamplingParams(seed=0, max_tokens=640, logit_bias=no_tags)

    print(f"| Phrase | Right of {count} | Tokens in an answer | Answers that go on thinking |")
    print("|---" * 4 + "|")
    for phrase in PHRASES:
        closing = encode(f"{phrase}\n{DEFAULT_FORMAT.end_think}\n\n")
        closed = [p + t.token_ids + closing for p, t in zip(prompts, thoughts, strict=True)]
        answers = llm.generate(closed, params)
        marks = map(mark_chat, (a.text for a in answers), (p.answer for p in exam.problems))
        right = sum(mark.flexible for mark in marks)
        tokens = sum(len(answer.token_ids) for answer in answers) / count
        musing = sum(bool(_MUSING.search(answer.text)) for answer in answers)
        print(f"| {phrase.strip() or 'None'} | {right} | {tokens:.0f} | {musing} |", flush=True)


if __name__ == "__main__":
    main()
