"""Compares shares of max_tokens to reserve for the answer, counting the replies that have one."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from finback import LLM, Reply, SamplingParams
from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import set_exam
from finback.evals.gsm8k.scoring import mark_chat
from finback.generation import steering

# A model wrote these, before any was measured.
EVERYDAY = [
    "What is the capital of Australia?",
    "Give me a name for a bakery.",
    "Translate 'see you tomorrow' into French.",
    "How long should I boil an egg?",
    "Write a two-line birthday message for my aunt.",
    "What does HTTP 404 mean?",
    "Is 91 a prime number?",
    "Convert 5 miles to kilometres.",
    "Suggest a film for a rainy evening.",
    "How do I list hidden files in a shell?",
    "Summarise the plot of Hamlet in one sentence.",
    "What is the difference between a virus and a bacterium?",
    "Fix the grammar: 'Me and him goes to school.'",
    "Write a regular expression for a five-digit postcode.",
    "Why do leaves turn red in autumn?",
    "What is 15% of 240?",
    "Should I water a cactus every day?",
    "Give a title to a chat about saving for a house.",
    "Is this review positive or negative? 'The battery died in a week.'",
    "Say hello.",
]


def replies(llm: LLM, questions: list[str], **options: object) -> list[Reply]:
    with ThreadPoolExecutor(len(questions)) as workers:
        return list(
            workers.map(partial(llm.chat, params=SamplingParams(seed=0, **options)), questions)
        )


def fixed(share: float, max_tokens: int) -> int:
    return int(share * max_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, nargs="?", help="without it, everyday requests")
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--shares", type=float, nargs="+", default=[], help="0 is the plain cut")
    arguments = parser.parse_args()
    llm, questions, answers = LLM(arguments.model), EVERYDAY, []
    if arguments.gsm8k:
        exam = set_exam(EvalOptions(data=str(arguments.gsm8k), chat=True))
        questions, answers = exam.prompts[: arguments.questions], [p.answer for p in exam.problems]
    llm.chat("Hello", SamplingParams(max_tokens=1))  # so that all share the system prompt
    print(
        f"| max_tokens | Share | Answers of {len(questions)} | Finished | Right |\n"
        + "|---" * 5
        + "|"
    )
    rules = {share: partial(fixed, share) for share in arguments.shares}
    rules["default"] = steering.kept_for_answer
    for max_tokens in arguments.max_tokens:
        for share, rule in rules.items():
            steering.kept_for_answer = rule
            said = replies(llm, questions, max_tokens=max_tokens, reserve_answer=share != 0)
            answered = sum(bool(reply.text.strip()) for reply in said)
            finished = sum(reply.finish_reason == "stop" for reply in said)
            right = sum(mark.flexible for mark in map(mark_chat, (r.text for r in said), answers))
            cells = max_tokens, share, answered, finished, right if answers else ""
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
