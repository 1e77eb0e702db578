"""The `finback eval gsm8k` command."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from finback.cli import options
from finback.errors import FinbackError, InputError
from finback.evals.gsm8k.options import EvalOptions
from finback.options import LoadOptions

if TYPE_CHECKING:
    from finback.evals.gsm8k.run import Report


@options.with_options
def command(
    how: EvalOptions,
    load: LoadOptions,
    model: options.ModelArgument = None,
    model_flag: options.ModelFlag = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure the GSM8K accuracy of MODEL or of a server, as lm_eval scores it."""
    import asyncio

    from finback.evals.gsm8k.prompts import set_exam
    from finback.evals.gsm8k.run import evaluate
    from finback.evals.gsm8k.solvers import LocalSolver, ServerSolver, Solver

    name = options.one_model(model, model_flag, "" if how.base_url else None)
    solver: Solver
    if how.base_url:
        _refuse_load_flags(load)
        solver, exam = ServerSolver(how.base_url, name, how), set_exam(how)
    else:
        exam, llm = set_exam(how), options.open_lazily(name, load)
        solver = LocalSolver(llm, how)
    report = asyncio.run(evaluate(exam, solver, how))

    passed = how.min is None or report.flexible.accuracy >= how.min
    if as_json:
        print(json.dumps(asdict(report) | {"min": how.min, "passed": passed}))
    else:
        _print(report)
    if not passed:
        raise FinbackError(
            f"The flexible score, {report.flexible.correct} of {report.questions} "
            f"({report.flexible.accuracy:.4f}), is below the floor of {how.min}."
        )


def _refuse_load_flags(load: LoadOptions) -> None:
    if name := next(iter(load.given()), None):
        flag = "--" + name.replace("_", "-")
        raise InputError(f"{flag} is for a model that runs here. Drop it, or --base-url.")


def _print(report: "Report") -> None:
    from finback.cli.tables import print_table

    manner = "chat" if report.chat else f"{report.shots}-shot"
    print(", ".join(filter(None, [report.model, report.precision, manner])))
    print(f"{report.questions} questions from {report.data}, in {report.seconds:.0f} s")
    if report.examples:
        print(
            "Examples from", "its other rows" if report.examples == report.data else report.examples
        )
    print()
    rows = [
        (name, str(s.correct), f"{s.accuracy:.4f}", "" if s.stderr is None else f"{s.stderr:.4f}")
        for name, s in (("strict-match", report.strict), ("flexible-extract", report.flexible))
    ]
    print_table(("Scoring", "Correct", "Accuracy", "Standard error"), rows)
    if report.truncated:
        print(f"\n{report.truncated} of the replies reached the token limit.")
