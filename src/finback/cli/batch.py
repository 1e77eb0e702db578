"""finback run --prompts FILE --results FILE

Results are JSON Lines. Each is appended as it comes, so a kill loses none, and at the end they are
put in order. A row is known again by its key: a hash of its prompt and its id.
"""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finback import progress, storage
from finback.errors import InputError
from finback.llm import LLM
from finback.params import SamplingParams
from finback.text.prompt_file import Row, read_prompts

log = logging.getLogger(__name__)

FORMAT = "finback-results-1"

Result = dict[str, Any]


def answer_file(
    llm: LLM, prompts: Path, path: Path, params: SamplingParams, system: str | None, at_once: int
) -> None:
    rows = dict(_keyed(read_prompts(prompts)))
    if path.exists() and path.samefile(prompts):
        raise InputError("--results is the file of prompts. Name another.")
    llm.requests.generation(
        llm.prompter.for_request("Hi", params), params
    )  # a bad option fails once
    given = {
        name: value
        for name, value in vars(params).items()
        if value != getattr(SamplingParams(), name)
    }
    settings = _digest([llm.model.checkpoint.name, llm.deployment.precision, system, given])

    def answer(key: str) -> Result:
        row = rows[key]
        result = {"format": FORMAT, "settings": settings, "key": key} | _about(row)
        turns = (
            [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        )
        if row.error:
            return result | {"error": row.error}
        try:
            reply = llm.chat([{"role": "system", "content": system}] * bool(system) + turns, params)
        except InputError as error:
            return result | {"error": str(error)}
        return result | reply.as_json()

    with _results(path, settings, rows) as results, path.open("ab") as file:
        wanted = [key for key in rows if key not in results]
        if len(wanted) < len(rows):
            log.info(
                "%s already has %d of the %d answers.", path, len(rows) - len(wanted), len(rows)
            )
        if wanted:
            llm.load()
        workers = ThreadPoolExecutor(2 * at_once)
        try:
            with progress.track("Answering", len(wanted), "prompts") as advance:
                for done in as_completed([workers.submit(answer, key) for key in wanted]):
                    result = done.result()
                    results[result["key"]] = result
                    file.write(_line(result))
                    file.flush()
                    advance(1)
        finally:
            workers.shutdown(wait=False, cancel_futures=True)

    bad = [results[key] for key in rows if "error" in results[key]]
    for result in bad:
        log.warning("%s, row %d: %s", prompts, result["row"], result["error"])
    if bad:
        raise InputError(
            f"{len(bad)} of {len(rows)} rows have no answer; the others are in {path}. "
            "Mend them, and run this again."
        )


@contextmanager
def _results(path: Path, settings: str, rows: dict[str, Row]) -> Iterator[dict[str, Result]]:
    """The answers so far. Those whose prompts have left the file are kept too, at its end."""

    def write() -> None:
        ordered = [results[key] | _about(row) for key, row in rows.items() if key in results]
        with storage.write_whole(path) as file:
            file.writelines(
                map(_line, [*ordered, *(r for key, r in results.items() if key not in rows)])
            )

    path = path.resolve()
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {path}.") from None
    with lock:
        results = {r["key"]: r for r in _read(path, settings) if "error" not in r}
        write()
        try:
            yield results
        finally:
            write()


def _read(path: Path, settings: str) -> Iterator[Result]:
    data = path.read_bytes() if path.exists() else b""
    lines = data.decode(json.detect_encoding(data), "replace").split("\n")
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
            known = result["format"] == FORMAT and isinstance(result["key"], str)
        except (ValueError, KeyError, TypeError):
            is_torn = number == len(lines) and _line({"format": FORMAT})[:-2].decode().startswith(
                line[:30]
            )
            if is_torn or not line.strip():
                continue
            known = False
        if not known:
            raise InputError(
                f"{path}, line {number} is not a result that this Finback wrote. Delete that "
                "line, or give --results another file."
            )
        if result.get("settings") != settings and "error" not in result:
            raise InputError(
                f"{path} has answers from another model or other options. Use the same, or give "
                "--results another file."
            )
        yield result


def _keyed(rows: list[Row]) -> Iterator[tuple[str, Row]]:
    seen: Counter[str] = Counter()
    for row in rows:
        seen[digest := _digest([row.prompt, row.id])] += 1
        yield f"{digest}-{seen[digest]}", row


def _about(row: Row) -> Result:
    return {"row": row.number, "prompt": row.prompt} | ({} if row.id is None else {"id": row.id})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _line(result: Result) -> bytes:
    return json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
