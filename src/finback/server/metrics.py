"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finback.engine.speculation.speculator import DraftCounts
from finback.engine.status import Dispatcher, Status
from finback.generation.events import Token
from finback.generation.reply import Reply

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_LABELS = ["model_name", "engine"]


def _drafts(status: Status) -> DraftCounts:
    return status.drafts or DraftCounts([])


_Readings = dict[str, tuple[str, Callable[[Status], float]]]
_GAUGES: _Readings = {
    "num_requests_running": ("Sequences being computed.", lambda s: s.running),
    "num_requests_waiting": ("Sequences in the queue.", lambda s: s.waiting),
    "num_requests_parked": ("Sequences that await a slow reader.", lambda s: s.parked),
    "kv_cache_usage_perc": ("Pages in use, from 0 to 1.", lambda s: s.cache_usage),
}
_COUNTERS: _Readings = {
    "num_preemptions": ("Sequences set back for want of pages.", lambda s: s.preemptions),
    "spec_decode_num_drafts": ("Runs of drafts that were checked.", lambda s: _drafts(s).checks),
    "spec_decode_num_draft_tokens": ("The tokens in them.", lambda s: _drafts(s).drafted),
    "spec_decode_num_accepted_tokens": ("Those that were accepted.", lambda s: _drafts(s).accepted),
}


class Metrics(Collector):
    def __init__(self, prefix: str) -> None:
        self.registry, self._prefix = CollectorRegistry(), prefix
        self._families: dict[str, Any] = {}
        self._models: dict[str, ModelMetrics] = {}
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, model: str) -> "ModelMetrics":
        if model not in self._models:
            self._models[model] = ModelMetrics(self._family, model)
        return self._models[model]

    def _family(self, kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
        if name not in self._families:
            whole = f"{self._prefix}:{name}"
            self._families[name] = kind(
                whole, text, [*_LABELS, *labels], registry=self.registry, **more
            )
        return self._families[name]

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are read from each engine when Prometheus scrapes."""
        statuses = [
            ([model, str(number)], status)
            for model, own in self._models.items()
            for number, status in enumerate(own.engine.statuses() if own.engine else [])
        ]
        for kind, readings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (text, read) in readings.items():
                family = kind(f"{self._prefix}:{name}", text, labels=_LABELS)
                for own, status in statuses:
                    family.add_metric(own, read(status))
                yield family
        name = f"{self._prefix}:spec_decode_num_accepted_tokens_per_pos"
        family = CounterMetricFamily(name, "The same by position.", labels=[*_LABELS, "position"])
        for own, status in statuses:
            for position in range(len(kept := _drafts(status).kept) - 1):
                family.add_metric([*own, str(position)], sum(kept[position + 1 :]))
        yield family


class ModelMetrics:
    def __init__(self, family: Callable[..., Any], model: str) -> None:
        self.engine: Dispatcher | None = None
        self._labels = [model, "0"]

        def counter(name: str, text: str) -> Counter:
            return cast(Counter, family(Counter, name, text).labels(*self._labels))

        def histogram(name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return cast(
                Histogram, family(Histogram, name, text, buckets=buckets).labels(*self._labels)
            )

        self.refused = counter("request_refused", "Requests that found the queue full.")
        self._prompted = counter("prompt_tokens", "Tokens of prompts.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._ended = family(
            Counter, "request_success", "Sequences that have ended.", "finished_reason"
        )
        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gaps = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._pace = histogram("request_time_per_output_token_seconds", "A reply's mean gap.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From there to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From there to the last token.")
        self._prompts = histogram("request_prompt_tokens", "The length of a prompt.", _TOKENS)
        self._replies = histogram("request_generation_tokens", "The length of a reply.", _TOKENS)

    def token(self, token: Token) -> None:
        self._generated.inc()
        if token.previous is not None:
            self._gaps.observe(token.time - token.previous)
            return
        request, now = token.request, token.time
        arrival = request.arrival or now
        started = request.started or arrival
        self._prompted.inc(request.prompt_length)
        self._queries.inc(request.prompt_length)
        self._hits.inc(request.cached_tokens or 0)
        self._first.observe(now - arrival)
        self._queued.observe(started - arrival)
        self._prefill.observe(now - started)

    def ended(self, reply: Reply | None) -> None:
        """Records the end of a sequence. `reply` is None if it was aborted."""
        self._ended.labels(*self._labels, reply.finish_reason if reply else "abort").inc()
        if reply is None:
            return
        timings = reply.timings
        self._whole.observe(timings.total_time)
        self._decode.observe(timings.total_time - (timings.time_to_first_token or 0))
        if timings.tokens_per_second:
            self._pace.observe(1 / timings.tokens_per_second)
        self._prompts.observe(reply.usage.prompt_tokens)
        self._replies.observe(reply.usage.completion_tokens)
