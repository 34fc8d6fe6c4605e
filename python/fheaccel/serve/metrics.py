"""What a service tells Prometheus. Nothing here names a client."""

from __future__ import annotations

import prometheus_client as prometheus

from fheaccel.serve.jobs import Jobs
from fheaccel.serve.store import KeyStore

_SECONDS = tuple(4.0**power for power in range(-4, 7))


class Metrics:
    def __init__(self, jobs: Jobs, store: KeyStore) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.refusals = prometheus.Counter(
            "fheaccel_refusals", "Requests refused or failed.", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "fheaccel_evaluation_seconds", "Of a request.", buckets=_SECONDS, registry=registry
        )
        self.sessions = prometheus.Gauge(
            "fheaccel_sessions", "Clients whose keys are in memory.", registry=registry
        )
        queued = prometheus.Gauge("fheaccel_queue", "Requests with no result.", registry=registry)
        queued.set_function(jobs.__len__)
        disk = prometheus.Gauge("fheaccel_key_bytes", "Of keys on disk.", registry=registry)
        disk.set_function(lambda: store.used_bytes)
