"""Runs GSM8K: asks the questions that are still unanswered, and scores all the replies."""

import asyncio
import hashlib
import json
import logging
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback import progress
from finback.evals.gsm8k.journal import Journal, open_journal
from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import Exam
from finback.evals.gsm8k.scoring import Score, mark_chat, mark_completion
from finback.evals.gsm8k.solvers import Solver, sampling
from finback.files import storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    model: str
    precision: str | None  # unknown for a server
    chat: bool
    shots: int
    data: str
    examples: str | None
    questions: int
    resumed: int  # replies reused from an earlier run
    truncated: int  # replies that reached the token limit
    seconds: float  # the time that the new replies took
    strict: Score
    flexible: Score


async def evaluate(exam: Exam, solver: Solver, options: EvalOptions) -> Report:
    problems = exam.problems[: options.limit]
    async with solver as identity:
        digest = hashlib.sha256(json.dumps(exam.prompts).encode()).hexdigest()[:16]
        settings = {**identity, "chat": options.chat, **sampling(options), "prompts": digest}
        with _journal(options.resume, settings) as journal:
            missing = [i for i in range(len(problems)) if i not in journal.answers]
            if resumed := len(problems) - len(missing):
                log.info("%s already has %d of the replies.", options.resume, resumed)
            began = time.perf_counter()
            await _ask({i: exam.prompts[i] for i in missing}, solver, journal, options)
            seconds = time.perf_counter() - began

    answers = [journal.answers[index] for index in range(len(problems))]
    mark = mark_chat if options.chat else mark_completion
    marks = [mark(a.text, p.answer) for a, p in zip(answers, problems, strict=True)]
    return Report(
        model=identity["model"],
        precision=identity.get("precision"),
        chat=options.chat,
        shots=exam.shots,
        data=str(exam.data),
        examples=str(exam.examples) if exam.examples else None,
        questions=len(problems),
        resumed=resumed,
        truncated=sum(answer.finish_reason == "length" for answer in answers),
        seconds=seconds,
        strict=Score.of([each.strict for each in marks]),
        flexible=Score.of([each.flexible for each in marks]),
    )


@contextmanager
def _journal(chosen: str | None, settings: dict[str, Any]) -> Iterator[Journal]:
    """Opens the journal of replies. Old replies are reused only on request, since they may come
    from another deployment."""
    if chosen:
        with open_journal(Path(chosen).expanduser(), settings) as journal:
            yield journal
        return
    runs = storage.home() / "gsm8k"
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=runs))
    path, worth_keeping = folder / "replies.jsonl", False
    log.info("If this run is cut short, go on with --resume %s", shlex.quote(str(path)))
    try:
        with open_journal(path, settings) as journal:
            try:
                yield journal
            except BaseException:
                worth_keeping = bool(journal.answers)
                raise
    finally:
        if not worth_keeping:
            shutil.rmtree(folder)


async def _ask(
    prompts: dict[int, str], solver: Solver, journal: Journal, options: EvalOptions
) -> None:
    waiting = iter(prompts.items())

    async def work() -> None:
        for index, prompt in waiting:
            journal.add(index, await solver.answer(prompt))
            advance(1)

    with progress.track("Asking", len(prompts), "questions") as advance:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(options.num_concurrent):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
