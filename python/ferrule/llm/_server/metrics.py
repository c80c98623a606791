"""Prometheus metrics. Each application has a registry of its own."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ferrule.llm._language_model import LanguageModel

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.open_requests = Gauge("ferrule_open_requests", "Requests that run or wait", registry=registry)
        self.prompt_tokens = self.counter("prompt_tokens", "Tokens in prompts, or in texts to embed or rerank")
        self._requests = self.counter("requests", "Requests that have ended. 499: the client left", "route", "status")
        self._request_seconds = self.seconds("request", "The time to answer a request in full", "route")

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"ferrule_{name}", meaning, labels, registry=self.registry)

    def seconds(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(f"ferrule_{name}_seconds", meaning, labels, registry=self.registry, buckets=_SECONDS)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._request_seconds.labels(route).observe(seconds)


class GenerationMetrics(Collector):
    def __init__(self, metrics: Metrics, model: LanguageModel) -> None:
        self._model = model
        self.prompt_tokens = metrics.prompt_tokens
        self.cached_tokens = metrics.counter("cached_prompt_tokens", "Tokens in prompts that were not computed again")
        self.generated_tokens = metrics.counter("generated_tokens", "Tokens of the choices that have ended")
        self.first_token = metrics.seconds("time_to_first_token", "From a request's arrival")
        self.later_tokens = metrics.seconds("time_per_output_token", "The mean of a choice, after its first token")
        metrics.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        usage = self._model.usage
        yield GaugeMetricFamily("ferrule_running_sequences", "Sequences that share the model's steps", usage.running)
        yield GaugeMetricFamily("ferrule_waiting_sequences", "Sequences that wait for room", usage.waiting)
        yield GaugeMetricFamily("ferrule_cache_pages", "Pages in the cache", usage.pages)
        yield GaugeMetricFamily("ferrule_used_cache_pages", "Pages that running sequences hold", usage.used_pages)
        yield CounterMetricFamily("ferrule_preemptions", "Times that a sequence gave up its pages", usage.preemptions)
