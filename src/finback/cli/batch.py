"""Answers a file of prompts, for `finback run --prompts FILE --results FILE`."""

import logging
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from finback import progress
from finback.api import LLM
from finback.api.identity import identity
from finback.cli import options
from finback.cli.prompt_file import Row, read_prompts
from finback.cli.results_file import ResultsFile, Settings, ran_out_thinking
from finback.cli.results_formats import Result
from finback.errors import InputError, first_problem
from finback.options import SamplingParams

log = logging.getLogger(__name__)


def answer_file(
    llm: LLM,
    prompts: Path,
    path: Path,
    params: SamplingParams,
    system: str | None,
    at_once: int,
    column: str | None = None,
) -> None:
    keeps_last = bool(params.continue_final_message or params.add_generation_prompt)
    rows = read_prompts(prompts, column, keeps_last=keeps_last)
    if path.exists() and path.samefile(prompts):
        raise InputError("--results is the file of prompts. Name another.")
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise InputError(f"{path} is {kind}. Give --results a file, such as answers.jsonl.")
    options.check_request(llm, params)
    model, precision = llm.model.checkpoint.name, llm.plan.precision
    settings = Settings(model, precision, system, params.given(), identity(llm.model))
    results = ResultsFile(path, rows, settings)

    with results.opened():
        wanted = results.unanswered()
        if answered := len(rows) - len(wanted):
            log.info("%s already has %d of the %d answers.", path, answered, len(rows))
        if wanted:
            llm.load()
        workers = ThreadPoolExecutor(2 * at_once)
        try:
            keys = {workers.submit(_answer, llm, r, params, system): k for k, r in wanted.items()}
            with progress.track("Answering", len(wanted), "prompts") as advance:
                for done in as_completed(keys):
                    results.add(keys[done], done.result())
                    advance(1)
        finally:
            workers.shutdown(wait=False, cancel_futures=True)

    if failures := results.failures():
        for result in failures:
            log.warning("%s, row %d: %s", prompts, result["row"], result["error"])
        raise InputError(
            f"{len(failures)} of {len(rows)} rows have no answer; the others are in {path}. "
            "Mend them, and run this again."
        )


def _answer(llm: LLM, row: Row, params: SamplingParams, system: str | None) -> Result:
    if row.error:
        return {"error": row.error}
    try:
        params = _with_request(params, row) if row.request else params
        result = llm.chat(options.messages(system, row.prompt), params).as_json()
    except InputError as error:
        return {"error": str(error)}
    advice = "It ran out of tokens before it answered. Raise --max-tokens."
    return result | {"error": advice} if ran_out_thinking(result) else result


def _with_request(params: SamplingParams, row: Row) -> SamplingParams:
    """Overrides the flags with a row's own request fields, parsed as the server would."""
    from pydantic import ValidationError

    from finback.server.errors import ApiError
    from finback.server.protocols.openai.bodies import ChatOptions

    try:
        body = ChatOptions.model_validate(row.request)
        if (body.n or 1) > 1:
            raise InputError("A row's body cannot set n. Take it out.")
        return params.updated(**body.params().chosen())
    except ValidationError as error:
        path, problem = first_problem(error.errors())
        raise InputError(f"{path[0]} {problem}." if path else problem) from None
    except ApiError as error:
        raise InputError(str(error)) from None
