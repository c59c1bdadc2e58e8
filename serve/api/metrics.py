"""GET /metrics: the running totals, under SGLang's names and labels."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from serve.api.info import measure_load
from serve.api.served import ServedModel
from serve.stats import BOUNDS_S, Histogram, RequestStats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RANK_LABELS = {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}

Labels = dict[str, str]
Series = tuple[Labels, float | Histogram]

LOAD_GAUGES = {  # each with its field of the load
    "num_running_reqs": ("num_running_reqs", "Requests in the running batch"),
    "num_queue_reqs": ("num_waiting_reqs", "Requests that wait for a place in it"),
    "num_used_tokens": ("num_used_tokens", "KV slots that requests hold"),
    "max_total_num_tokens": ("max_total_num_tokens", "KV slots in the pool"),
    "token_usage": ("token_usage", "The share of the pool that requests hold"),
    "num_pages": ("num_pages", "Pages in the pool"),
}
REQUEST_METRICS = {  # each with its field of `RequestStats`
    "num_requests": ("num_requests", "counter", "Requests that have ended"),
    "prompt_tokens": ("num_prompt_tokens", "counter", "Their prompts' tokens"),
    "generation_tokens": ("num_output_tokens", "counter", "Their outputs' tokens"),
    "time_to_first_token_seconds": ("time_to_first_token", "histogram", "Until the first token"),
    "e2e_request_latency_seconds": ("latency", "histogram", "Until the last token"),
}


class Metrics(Collector):
    """Reads everything when it is scraped. `requests` is keyed by whether they were streamed."""

    def __init__(self, model: ServedModel, requests: Mapping[bool, RequestStats]) -> None:
        self._model, self._requests = model, requests
        self._labels = {"model_name": model.name, "engine_type": "unified"}
        self._window = model.engine.scheduler.stats.rates
        self._num_older_preemptions = self._num_recent_preemptions = 0

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_scheduler()
        yield from self._collect_requests()

    def _collect_scheduler(self) -> Iterator[Metric]:
        scheduler, load = self._model.engine.scheduler, measure_load(self._model)
        stats, capacity, labels = scheduler.stats, scheduler.capacity, self._labels | RANK_LABELS
        for name, (field, text) in LOAD_GAUGES.items():
            yield _family(name, "gauge", text, (labels, load[field]))
        others: list[tuple[str, str, str, float | Histogram]] = [
            ("page_size", "gauge", "Tokens in a page", capacity.page_size),
            ("gen_throughput", "gauge", "Output tokens a second", stats.rates.output_tokens_per_s),
            ("cache_hit_rate", "gauge", "Cached share of prompts", stats.rates.cache_hit_rate),
            ("num_retracted_requests", "counter", "Preemptions", scheduler.num_preemptions),
            ("num_retracted_reqs", "gauge", "Recent preemptions", self._count_recent_preemptions()),
            ("spec_accept_length", "gauge", "A stream's tokens a step", stats.rates.accept_length),
            ("spec_accept_rate", "gauge", "Accepted share of drafts", stats.rates.accept_rate),
            (
                "spec_verify_calls",
                "counter",
                "Steps of speculating streams",
                stats.num_verifications,
            ),
            ("queue_time_seconds", "histogram", "Until admission", stats.queue_time),
        ]
        for name, kind, text, value in others:
            yield _family(name, kind, text, (labels, value))
        shape = {"page_size": str(capacity.page_size), "num_pages": str(capacity.num_pages)}
        yield _family("cache_config_info", "gauge", "The pool's shape", (labels | shape, 1))

    def _count_recent_preemptions(self) -> int:
        """Renewed at most once in a window of the rates, so that several scrapers see the same."""
        scheduler = self._model.engine.scheduler
        if scheduler.stats.rates is not self._window:
            self._window = scheduler.stats.rates
            self._num_older_preemptions += self._num_recent_preemptions
            self._num_recent_preemptions = scheduler.num_preemptions - self._num_older_preemptions
        return self._num_recent_preemptions

    def _collect_requests(self) -> Iterator[Metric]:
        labels, both = self._labels, self._requests.values()
        for name, (field, kind, text) in REQUEST_METRICS.items():
            series = (
                (labels | {"is_streaming": str(is_streamed).lower()}, getattr(stats, field))
                for is_streamed, stats in self._requests.items()
            )
            yield _family(name, kind, text, *series)
        cached = labels | {"cache_source": "device"}, sum(s.num_cached_tokens for s in both)
        aborted = labels, sum(stats.num_aborted for stats in both)
        gaps = labels, self._model.engine.scheduler.stats.inter_token_latency
        yield _family("cached_tokens", "counter", "Prompt tokens found in the cache", cached)
        yield _family("num_aborted_requests", "counter", "Requests that were cut short", aborted)
        yield _family("inter_token_latency_seconds", "histogram", "Between two tokens", gaps)


def _family(name: str, kind: str, text: str, *series: Series) -> Metric:
    family = Metric(f"sglang:{name}", text, kind)
    for labels, value in series:
        if isinstance(value, Histogram):
            for bound, count in zip((*BOUNDS_S, "+Inf"), accumulate(value.counts), strict=True):
                family.add_sample(f"{family.name}_bucket", labels | {"le": str(bound)}, count)
            family.add_sample(f"{family.name}_count", labels, sum(value.counts))
            family.add_sample(f"{family.name}_sum", labels, value.sum_s)
        else:
            family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels, value)
    return family
