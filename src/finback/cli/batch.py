"""finback run --prompts FILE --results FILE"""

import logging
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from finback import progress
from finback.cli import options
from finback.cli.results_file import Result, ResultsFile
from finback.errors import InputError
from finback.llm import LLM
from finback.params import SamplingParams
from finback.text.prompt_file import Row, read_prompts

log = logging.getLogger(__name__)


def answer_file(
    llm: LLM, prompts: Path, path: Path, params: SamplingParams, system: str | None, at_once: int
) -> None:
    rows = read_prompts(prompts)
    if path.exists() and path.samefile(prompts):
        raise InputError("--results is the file of prompts. Name another.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --results a file, such as answers.jsonl.")
    options.check_request(llm, params)
    settings = [llm.model.checkpoint.name, llm.deployment.precision, system, options.given(params)]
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
        return llm.chat(options.messages(system, row.prompt), params).as_json()
    except InputError as error:
        return {"error": str(error)}
