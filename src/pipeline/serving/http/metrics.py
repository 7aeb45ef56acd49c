"""The server's Prometheus metrics."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from pipeline.serving.loaded_model import LoadedModel

# If this is set when prometheus_client is imported, all worker processes write their values to that directory.
MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class ServerMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        registry = None if MULTIPROCESS_VARIABLE in os.environ else self._registry
        if registry is None:
            MultiProcessCollector(self._registry)
        self._requests = Counter("pipeline_requests", "Finished requests.", ["path", "status"], registry=registry)
        self._latency = Histogram(
            "pipeline_request_duration_seconds",
            "The time from a request's headers to its response.",
            ["path"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._rows = Counter("pipeline_rows", "Scored rows.", registry=registry)
        self._warned_rows = Counter("pipeline_rows_with_warnings", "Scored rows with a warning.", registry=registry)
        self._version = Gauge(
            "pipeline_model_version",
            "The served version.",
            ["model"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )

    def record_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        self._latency.labels(path).observe(seconds)

    def record_rows(self, model: LoadedModel, predictions: list[dict[str, object]]) -> None:
        warning_names = [model.get_output_name("warnings", member) for member in model.members]
        self._rows.inc(len(predictions))
        self._warned_rows.inc(sum(any(row[name] for name in warning_names) for row in predictions))

    def render_text(self, model: LoadedModel) -> bytes:
        """Return all metrics in Prometheus's text format, with the versions of `model`."""
        for member in model.members:
            self._version.labels(member.name).set(member.version)
        return generate_latest(self._registry)
