"""A load test: one run for each concurrency."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from finback import progress
from finback.bench.endpoint import Endpoint, RequestError
from finback.bench.serving import metrics
from finback.bench.serving.client import Client, Record
from finback.bench.serving.options import Load, Reporting, Target
from finback.bench.serving.vocabulary import Vocabulary, find_vocabulary
from finback.bench.serving.workload import make_jobs

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    result: dict[str, Any]  # as it is stored
    records: list[Record]


async def bench(
    model: str | None, served: str | None, target: Target, load: Load, reporting: Reporting
) -> AsyncIterator[Run]:
    """Runs a load test, and yields each concurrency's result as soon as it ends.

    `served` is the model's name in requests, where that differs from its own.
    """
    concurrencies = load.concurrencies()
    async with Endpoint(target.url, target.api_key, target.timeout) as endpoint:
        served = served or model or await endpoint.only_model()
        vocabulary = await find_vocabulary(target.tokenizer, model or served, endpoint, served)
        client = Client(endpoint, target, served, load.ignore_eos)
        for number, concurrency in enumerate(concurrencies):
            jobs = await make_jobs(load, vocabulary, number)
            for _ in range(load.num_warmups):
                if error := (await client.send(jobs[0])).error:
                    raise endpoint.explain(error)

            before = await _draft_counts(endpoint)
            if target.profile:
                await _profile(endpoint, "/start_profile")
            bar = progress.track(f"Concurrency {concurrency or 'unlimited'}", len(jobs), "requests")
            with nullcontext(lambda _: None) if reporting.disable_tqdm else bar as advance:
                records, duration = await client.run(jobs, concurrency, advance)
            if target.profile:
                await _profile(endpoint, "/stop_profile")
            await _count_missing_tokens(records, vocabulary)

            result = {
                "format_version": FORMAT_VERSION,
                "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
                "backend": target.backend,
                "model_id": model or served,
                "tokenizer_id": vocabulary.name,
                **_settings(load, concurrency),
                **metrics.summarize(records, duration, reporting),
                **metrics.acceptance(before, await _draft_counts(endpoint)),
                **(metrics.details(records) if reporting.save_detailed else {}),
            }
            yield Run(_with_notes(result, reporting.notes()), records)


def _settings(load: Load, concurrency: int | None) -> dict[str, Any]:
    lengths = {name: value for name, value in vars(load).items() if name.startswith("random_")}
    return {
        "best_of": 1,
        "num_prompts": load.num_prompts,
        "request_rate": "inf" if math.isinf(load.request_rate) else load.request_rate,
        "burstiness": "inf" if math.isinf(load.burstiness) else load.burstiness,
        "max_concurrency": concurrency,
        **lengths,
        "ignore_eos": load.ignore_eos,
        "seed": load.seed,
    }


def _with_notes(result: dict[str, Any], notes: dict[str, str]) -> dict[str, Any]:
    for key in sorted(notes.keys() & result.keys()):
        log.warning("--metadata %s is left out: the result has such a key of its own.", key)
    return notes | result


async def _count_missing_tokens(records: list[Record], vocabulary: Vocabulary) -> None:
    if uncounted := [r for r in records if r.output_tokens is None and not r.error]:
        log.warning("%d replies came without usage, so their text was counted.", len(uncounted))
    for record in uncounted:
        text = "".join(record.pieces).encode(errors="replace").decode()
        record.output_tokens = len(await vocabulary.encode(text))


async def _draft_counts(endpoint: Endpoint) -> dict[str, Any]:
    try:
        return dict(await endpoint.ask("/debug/mtp_stats"))
    except RequestError:
        return {}


async def _profile(endpoint: Endpoint, route: str) -> None:
    try:
        async with endpoint.request(endpoint.root + route, {}):
            pass
    except RequestError as error:
        log.warning("%s failed, and the run goes on without it. %s", route, error)
