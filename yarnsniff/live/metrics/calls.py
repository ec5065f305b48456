"""Metrics of RPC calls: counts, errors, latency, bytes and the busiest users."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, Histogram
from prometheus_client import Counter as CounterMetric

from yarnsniff.analyze.formatting import get_simple_class_name
from yarnsniff.dissect import Call
from yarnsniff.live.metrics.labels import OVERFLOW_LABEL, BoundedLabel, format_label
from yarnsniff.live.monitor import MonitorUpdate

MAX_UNKNOWN_METHOD_COUNT = 50  # methods in no schema; the others are a finite set
MAX_ERROR_SERIES_COUNT = 500
TOP_USER_COUNT = 20
USER_WINDOW_SECONDS = 60.0
_MAX_USER_COUNT = 10_000  # in one window
_LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)


class CallMetrics:
    """Counts the calls that pass the filters."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._calls = CounterMetric("yarnsniff_calls", "RPC calls.", ["method", "status"], registry=registry)
        self._errors = CounterMetric(
            "yarnsniff_call_errors",
            "Calls with status ERROR or FATAL.",
            ["method", "exception"],
            registry=registry,
        )
        self._latency = Histogram(
            "yarnsniff_call_latency_seconds",
            "Time from the end of a request to the end of its response.",
            ["method"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._bytes = CounterMetric(
            "yarnsniff_message_bytes", "Size of RPC frames.", ["method", "direction"], registry=registry
        )
        self._top_users = Gauge(
            "yarnsniff_top_user_calls",
            "Calls of the busiest users in the last full minute.",
            ["user"],
            registry=registry,
        )
        self._unknown_methods = BoundedLabel(MAX_UNKNOWN_METHOD_COUNT)
        self._error_series: set[tuple[str, str]] = set()
        self._user_counts = Counter[str]()
        self._window_start = math.inf

    def __call__(self, update: MonitorUpdate) -> None:
        for (method, status), calls in self._group_calls(update):
            self._calls.labels(method, status).inc(len(calls))
            self._bytes.labels(method, "request").inc(sum(call.request_size for call in calls))
            self._bytes.labels(method, "response").inc(sum(call.response_size for call in calls))
            histogram = self._latency.labels(method)
            for call in calls:
                if (latency := call.latency) is not None:
                    histogram.observe(latency)
                if status in ("ERROR", "FATAL"):
                    self._count_error(method, call)
                if (user := call.user) and (
                    user in self._user_counts or len(self._user_counts) < _MAX_USER_COUNT
                ):
                    self._user_counts[user] += 1
        self._publish_top_users(update.batch.current_time)

    def _group_calls(self, update: MonitorUpdate) -> Iterator[tuple[tuple[str, str], list[Call]]]:
        """Yield the calls by method label and status, since looking up a series is slow."""
        groups: dict[tuple[str, str], list[Call]] = defaultdict(list)
        for call in update.selected_results:
            if type(call) is Call:
                method = call.method
                if method is None or call.operation.problem:
                    method = self._unknown_methods.admit(method)
                groups[method, call.status].append(call)
        yield from groups.items()

    def _count_error(self, method: str, call: Call) -> None:
        series = method, format_label(get_simple_class_name(call.exception))
        if series not in self._error_series and len(self._error_series) >= MAX_ERROR_SERIES_COUNT:
            series = method, OVERFLOW_LABEL
        self._error_series.add(series)
        self._errors.labels(*series).inc()

    def _publish_top_users(self, now: float) -> None:
        self._window_start = min(self._window_start, now)
        if now - self._window_start >= USER_WINDOW_SECONDS:
            self._top_users.clear()
            for user, call_count in self._user_counts.most_common(TOP_USER_COUNT):
                self._top_users.labels(format_label(user)).set(call_count)
            self._user_counts.clear()
            self._window_start = now
