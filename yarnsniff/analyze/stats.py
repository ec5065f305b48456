"""Counts calls, errors, latency and bytes by group, incrementally and in bounded memory."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from yarnsniff.analyze.percentiles import PERCENTILES, compute_percentile
from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.yarn.protocols import Role, get_role

MAX_EXACT_LATENCIES = 4096
MAX_GROUP_COUNT = 100_000
OTHERS = "(others)"
_ZERO_BIN = -2000

GroupKey = tuple[Any, ...]


def get_host(endpoint: str) -> str:
    """Return the host of a `host:port` address."""
    return endpoint.rpartition(":")[0]


def _get_node_host(call: Call) -> str | None:
    """Return the host of the NodeManager that sent or received `call`."""
    if get_role(call.interface) in (Role.NODE, Role.LOCALIZER):
        return get_host(call.server)
    return get_host(call.client) if "ResourceTracker" in (call.interface or "") else None


# Attributes of `ApplicationState`. Their keys are application ids until `resolve_applications` replaces them.
APPLICATION_GROUPINGS = ("queue", "type")
GROUPINGS: dict[str, Callable[[Call], str | None]] = {
    "method": attrgetter("operation.method"),
    "client": lambda call: get_host(call.connection.client),  # its port changes with each connection
    "user": attrgetter("user"),
    "application": attrgetter("application"),
    "server": attrgetter("connection.server"),
    "protocol": attrgetter("protocol"),
    "exception": attrgetter("exception"),
    "node": _get_node_host,
    **dict.fromkeys(APPLICATION_GROUPINGS, attrgetter("application")),
}


class LatencyHistogram:
    """Keeps up to MAX_EXACT_LATENCIES exact samples, and beyond that logarithmic bins that are 1% wide.

    The result does not depend on the order of the samples.
    """

    __slots__ = ("bins", "max_binned_latency", "samples")

    def __init__(self) -> None:
        self.samples = array("d")
        self.bins = Counter[int]()
        self.max_binned_latency = 0.0

    def move_samples_to_bins(self) -> None:
        self.max_binned_latency = max(self.max_binned_latency, max(self.samples, default=0.0))
        log = math.log
        self.bins.update(
            [round(log(latency) * 100) if latency > 0 else _ZERO_BIN for latency in self.samples]
        )
        self.samples = array("d")

    def merge(self, other: LatencyHistogram) -> None:
        self.samples += other.samples
        self.bins.update(other.bins)
        self.max_binned_latency = max(self.max_binned_latency, other.max_binned_latency)
        if len(self.samples) > MAX_EXACT_LATENCIES:
            self.move_samples_to_bins()

    def compute_percentiles(self) -> dict[str, float | None]:
        """Return the nearest-rank percentiles in seconds. Each is None if there are no samples."""
        counts = None
        if self.bins:
            self.move_samples_to_bins()
            bins = sorted(self.bins)
            values = [min(math.exp(index / 100), self.max_binned_latency) for index in bins[:-1]] + [
                self.max_binned_latency
            ]
            counts = [self.bins[index] for index in bins]
        else:
            values = sorted(self.samples)
        return {
            name: round(max(compute_percentile(values, percent, counts), 0.0), 6) if values else None
            for name, percent in PERCENTILES.items()
        }


class CallCounters:
    """The totals of one group of calls."""

    __slots__ = (
        "call_count",
        "error_count",
        "latencies",
        "no_response_count",
        "request_bytes",
        "response_bytes",
    )

    def __init__(self) -> None:
        self.call_count = self.error_count = self.no_response_count = 0
        self.request_bytes = self.response_bytes = 0
        self.latencies = LatencyHistogram()

    def add(self, call: Call) -> None:
        request, response = call.rpc_request, call.rpc_response
        self.call_count += 1
        if request:
            self.request_bytes += request.size
        if response is None:
            self.no_response_count += not call.missed
            return
        self.response_bytes += response.size
        if response.status != "SUCCESS":
            self.error_count += 1
        if request:
            samples = self.latencies.samples
            samples.append(call.end_time - call.time)
            if len(samples) > MAX_EXACT_LATENCIES:
                self.latencies.move_samples_to_bins()

    def merge(self, other: CallCounters) -> None:
        self.call_count += other.call_count
        self.error_count += other.error_count
        self.no_response_count += other.no_response_count
        self.request_bytes += other.request_bytes
        self.response_bytes += other.response_bytes
        self.latencies.merge(other.latencies)


class CallStatistics:
    """Groups calls by the GROUPINGS that `group_by` names.

    With `interval` (seconds), the first item of each key is the start time of the call's interval.
    """

    def __init__(self, group_by: Sequence[str] = ("method",), interval: float | None = None) -> None:
        self.group_by, self.interval = tuple(group_by), interval
        self.groups: dict[GroupKey, CallCounters] = {}
        self.first_time, self.last_time = math.inf, -math.inf
        getters = [GROUPINGS[name] for name in group_by]
        if interval:
            self._get_key: Callable[[Call], GroupKey] = lambda call: (
                round(call.time // interval * interval, 6),
                *[getter(call) for getter in getters],
            )
        elif len(getters) == 1:
            (only_getter,) = getters
            self._get_key = lambda call: (only_getter(call),)
        else:
            self._get_key = lambda call: tuple([getter(call) for getter in getters])

    def feed(self, results: Iterable[CallOrNotice]) -> None:
        groups, get_key = self.groups, self._get_key
        calls = [result for result in results if type(result) is Call]
        for call in calls:
            key = get_key(call)
            (groups.get(key) or self._create_group(key)).add(call)
        if calls:
            times = [call.time for call in calls]
            self.first_time, self.last_time = min(self.first_time, *times), max(self.last_time, *times)

    def merge(self, groups: dict[GroupKey, CallCounters], first_time: float, last_time: float) -> None:
        """Add the `groups` and the time range of another process."""
        for key, counters in groups.items():
            (self.groups.get(key) or self._create_group(key)).merge(counters)
        self.first_time, self.last_time = min(self.first_time, first_time), max(self.last_time, last_time)

    def resolve_applications(self, applications: Mapping[str, object]) -> None:
        """Regroup by the APPLICATION_GROUPINGS of `applications`, which later calls may have supplied."""
        names = ("time", *self.group_by) if self.interval else self.group_by
        groups, self.groups = self.groups, {}
        for key, counters in groups.items():
            resolved_key = tuple(
                getattr(applications.get(value), name, None) or None
                if name in APPLICATION_GROUPINGS and value != OTHERS
                else value
                for name, value in zip(names, key, strict=True)
            )
            self.groups.setdefault(resolved_key, CallCounters()).merge(counters)

    def compute_total(self) -> CallCounters:
        total = CallCounters()
        for counters in self.groups.values():
            total.merge(counters)
        return total

    def to_records(self) -> list[dict[str, Any]]:
        """Return one record for each group, by interval and then by descending call count."""
        records = [self.build_record(key, self.groups[key]) for key in sorted(self.groups, key=str)]
        return sorted(records, key=lambda record: (record.get("time") or math.inf, -record["calls"]))

    def build_record(self, key: GroupKey, counters: CallCounters) -> dict[str, Any]:
        """Return the record that `stats --json` prints for one group."""
        names = ("time", *self.group_by) if self.interval else self.group_by
        seconds = self.last_time - self.first_time
        if self.interval and key and key[0] is not None:  # the first and last intervals are partial
            seconds = min(key[0] + self.interval, self.last_time) - max(key[0], self.first_time)
            seconds = max(seconds, self.interval / 10)
        return dict(zip(names, key, strict=False)) | {
            "calls": counters.call_count,
            "errors": counters.error_count,
            "unanswered": counters.no_response_count,
            "rate": round(counters.call_count / seconds, 4) if seconds > 0 else None,
            **counters.latencies.compute_percentiles(),
            "request_bytes": counters.request_bytes,
            "response_bytes": counters.response_bytes,
        }

    def _create_group(self, key: GroupKey) -> CallCounters:
        """Return the counters for a new `key`. Above MAX_GROUP_COUNT, new keys share one OTHERS group."""
        if len(self.groups) >= MAX_GROUP_COUNT:
            key = (None,) * bool(self.interval) + (OTHERS,) * len(self.group_by)
        return self.groups.setdefault(key, CallCounters())
