"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from mlx_qnext.engine.outputs import Usage
from mlx_qnext.server.pool import ModelPool

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKENS = ("prompt", "cached", "completion", "reasoning", "draft", "accepted")
_STATS = (
    (GaugeMetricFamily, "running", "Requests in the batch."),
    (GaugeMetricFamily, "waiting", "Requests in the queue."),
    (GaugeMetricFamily, "active_bytes", "Memory in use by MLX."),
    (GaugeMetricFamily, "snapshot_bytes", "Memory that holds reusable prompts."),
    (GaugeMetricFamily, "loaded_models", "Models in memory."),
    (CounterMetricFamily, "loads", "Times that a model was loaded."),
    (CounterMetricFamily, "steps", "Steps of the engine."),
    (CounterMetricFamily, "evictions", "Requests put back in the queue for want of memory."),
    (CounterMetricFamily, "batch_failures", "Batched steps that were rerun request by request."),
)


class Metrics:
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "qnext_requests", "Requests, by how they ended.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("qnext_tokens", "Tokens, by kind.", ["kind"], registry=registry)
        self._seconds = Histogram(
            "qnext_request_seconds", "To a reply's end.", buckets=_SECONDS, registry=registry
        )
        self._first = Histogram(
            "qnext_prompt_seconds", "To the first token.", buckets=_SECONDS, registry=registry
        )
        registry.register(self)

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def produced(self, usages: list[Usage]) -> None:
        for usage in usages:
            self._first.observe(usage.prompt_seconds)
            for kind in _TOKENS:
                self._tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))

    def collect(self) -> Iterator[Metric]:
        stats, healthy = self._pool.stats(), self._pool.fault() is None
        yield GaugeMetricFamily("qnext_healthy", "1 if the engine can serve.", int(healthy))
        for family, name, meaning in _STATS:
            yield family(f"qnext_{name}", meaning, stats[name])
