"""Builds the GSM8K prompts, with their few-shot examples."""

import logging
import random
from dataclasses import dataclass
from pathlib import Path

from finback.errors import InputError
from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.problems import Problem, download, read_problems

log = logging.getLogger(__name__)

STOPS = ["Question:", "</s>", "<|im_end|>"]  # lm_eval's

_SHOTS = 5
_DIRECTIVE = "Please reason step by step, and put your final answer within \\boxed{}."  # DeepSeek's


@dataclass(frozen=True)
class Exam:
    problems: list[Problem]
    prompts: list[str]
    data: Path
    shots: int = 0
    examples: Path | None = None  # the file that they are drawn from


def set_exam(options: EvalOptions) -> Exam:
    """Builds a prompt for every question, ignoring the limit so that a longer run can resume."""
    if options.chat and (options.examples or options.num_fewshot):
        raise InputError("--chat shows no examples. Drop --examples and --num-fewshot, or --chat.")
    if not options.chat and (options.votes or options.think_budget is not None):
        raise InputError("--votes and --think-budget need --chat.")
    data = Path(options.data).expanduser() if options.data else download("test")
    problems = read_problems(data)
    if options.chat:
        return Exam(problems, [f"{problem.question}\n{_DIRECTIVE}" for problem in problems], data)
    if options.num_fewshot == 0:
        return Exam(problems, [_prompt(problem, []) for problem in problems], data)

    examples = _examples_file(options, data)
    pool = problems if examples == data else read_problems(examples)
    own, wanted = pool == problems, options.num_fewshot or _SHOTS
    shots = min(wanted, len(set(pool)) - own)
    if shots < wanted:
        if options.num_fewshot or options.examples:
            raise InputError(f"{examples} has too few rows for {wanted} examples. Use --examples.")
        log.warning("%s has rows for %d examples, not %d. Use --examples.", examples, shots, wanted)
    chooser = random.Random(options.seed)
    prompts = [_prompt(p, _draw(chooser, pool, shots, p if own else None)) for p in problems]
    return Exam(problems, prompts, data, shots, examples if shots else None)


def _examples_file(options: EvalOptions, data: Path) -> Path:
    if options.examples:
        return Path(options.examples).expanduser()
    if not options.data:
        return download("train")
    beside = data.with_name("train.jsonl")
    return beside if beside.is_file() else data


def _draw(
    chooser: random.Random, pool: list[Problem], count: int, asked: Problem | None
) -> list[Problem]:
    """Draws few-shot examples with the same random calls as lm_eval, to get the same examples."""
    if asked is None:
        return chooser.sample(pool, count)
    drawn = [example for example in chooser.sample(pool, count + 1) if example != asked]
    if len(drawn) < count:  # the file has this question more than once
        return chooser.sample([example for example in pool if example != asked], count)
    return drawn[:count]


def _prompt(problem: Problem, examples: list[Problem]) -> str:
    solved = (f"Question: {example.question}\nAnswer: {example.answer}\n\n" for example in examples)
    return "".join(solved) + f"Question: {problem.question}\nAnswer:"
