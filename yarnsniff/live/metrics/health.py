"""Metrics of yarnsniff itself: packets, kernel drops, undecoded traffic, CPU and memory."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from yarnsniff.capture import CaptureCounters
from yarnsniff.dissect import DissectionCounters
from yarnsniff.live.monitor import MonitorUpdate


class HealthMetrics(Collector):
    """Copies the counters at each update, because the server's thread must not iterate over them."""

    def __init__(
        self, registry: CollectorRegistry, capture_counters: CaptureCounters, counters: DissectionCounters
    ) -> None:
        self._capture_counters, self._counters = capture_counters, counters
        self._problem_count = self._drop_count = self._overdue_count = 0
        self._update_time = 0.0
        registry.register(self)
        ProcessCollector(namespace="yarnsniff", registry=registry)

    def __call__(self, update: MonitorUpdate) -> None:
        self._problem_count = self._capture_counters.problems.total() + self._counters.problems.total()
        self._drop_count, self._overdue_count = update.drop_count, update.overdue_count
        self._update_time = update.batch.current_time

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "yarnsniff_packets", "Captured packets.", self._capture_counters.packet_count
        )
        yield CounterMetricFamily(
            "yarnsniff_kernel_dropped_packets", "Packets that the kernel dropped.", self._drop_count
        )
        yield CounterMetricFamily(
            "yarnsniff_problems",
            "Packets, messages and calls not decoded or not recorded.",
            self._problem_count,
        )
        yield GaugeMetricFamily(
            "yarnsniff_overdue_calls", "Calls waiting longer than --overdue.", self._overdue_count
        )
        yield GaugeMetricFamily(
            "yarnsniff_last_update_timestamp_seconds",
            "Capture time that has been processed.",
            self._update_time,
        )
