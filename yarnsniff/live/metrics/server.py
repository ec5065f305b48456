"""Serves the metrics over HTTP."""

from prometheus_client import CollectorRegistry, disable_created_metrics, start_http_server

from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.capture import CaptureCounters
from yarnsniff.dissect import DissectionCounters
from yarnsniff.errors import YarnsniffError
from yarnsniff.live.metrics.calls import CallMetrics
from yarnsniff.live.metrics.cluster import ClusterMetrics
from yarnsniff.live.metrics.health import HealthMetrics
from yarnsniff.live.monitor import MonitorObserver


def create_metrics(
    diagnosis: Diagnosis, capture_counters: CaptureCounters, counters: DissectionCounters
) -> tuple[CollectorRegistry, list[MonitorObserver]]:
    """Return a registry of all metrics, and the observers that update it after `diagnosis`."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    return registry, [
        CallMetrics(registry),
        ClusterMetrics(registry, diagnosis),
        HealthMetrics(registry, capture_counters, counters),
    ]


def start_server(address: str, registry: CollectorRegistry) -> str:
    """Serve `registry` at `[HOST:]PORT`, by default on loopback, and return the URL."""
    host, _, port = address.strip().rpartition(":")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise YarnsniffError(f"--metrics must be [HOST:]PORT with a port up to 65535, got {address!r}")
    host = host or "127.0.0.1"
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise YarnsniffError(f"--metrics: cannot listen on {host}:{port}: {error}") from None
    return f"http://{host}:{server.server_port}/metrics"
