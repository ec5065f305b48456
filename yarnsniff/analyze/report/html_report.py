"""Collects the data of the HTML report and renders its template.

Text from the wire enters the page only escaped by the template, or inside compressed JSON that the scripts
insert as text nodes. The Content Security Policy blocks all loads and all other scripts.
"""

import math
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

import jinja2
import orjson
from markupsafe import Markup

from yarnsniff.analyze import formatting
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.findings import Finding, Severity, build_citation
from yarnsniff.analyze.pipeline import Offloader
from yarnsniff.analyze.report.calls import CallStore, compress_to_base64, get_row_key
from yarnsniff.analyze.report.time_series import CallTimeSeries
from yarnsniff.analyze.report.timelines import TimelineBuilder
from yarnsniff.analyze.stats import CallStatistics
from yarnsniff.dissect import Call, CallFilter, CallOrNotice
from yarnsniff.dissect.failure_filter import may_report_failure
from yarnsniff.schema.text_masking.free_text import mask_text
from yarnsniff.text import escape_unprintable

_SCRIPTS = (
    "common.js",
    "view.js",
    "plots.js",
    "timelines.js",
    "applications.js",
    "search.js",
    "bodies.js",
    "calls.js",
    "main.js",
)


class HtmlReport:
    """One self-contained page with the findings, timelines, statistics and calls of `diagnosis`."""

    def __init__(self, diagnosis: Diagnosis, offload: Offloader) -> None:
        self._diagnosis = diagnosis
        self._timelines = TimelineBuilder(diagnosis)
        self._statistics, self._time_series = CallStatistics(), CallTimeSeries()
        self._is_failure = CallFilter(failures=True)
        self._classify_call = offload(self._classify_result)
        self._calls = CallStore(offload, lambda call: self._classify_call(call) is not None)
        self._first_time, self._last_time = math.inf, -math.inf
        diagnosis.register_handlers(self._timelines)

    def feed(self, results: list[CallOrNotice]) -> None:
        """Pass `results` to the diagnosis, and record those that its filter accepts."""
        self._diagnosis.feed(results)
        selected = []
        for result in results:
            is_failure = (
                self._classify_call(result) if type(result) is Call else self._classify_result(result)
            )
            if is_failure is not None:
                selected.append(result)
                self._time_series.add(result, is_failure)
                self._calls.add(result, is_failure)
        self._statistics.feed(selected)
        self._extend_time_range(selected)

    def render(self, sources: Sequence[str], problems: Counter[str], filter_options: str = "") -> bytes:
        """Return the page.

        `sources` are the file names, `problems` counts undecoded data by cause, and `filter_options` are the
        command-line filters that were applied.
        """
        findings, statistics = self._diagnosis.get_findings(), self._statistics
        evidence = [result for finding in findings for result in finding.evidence]
        self._calls.add_evidence(evidence, self._is_failure)
        self._extend_time_range(evidence)
        first_time, last_time = (self._first_time, self._last_time) if self._calls else (0.0, 0.0)
        style, script = _read_asset("page.css"), "\n".join(map(_read_asset, _SCRIPTS))
        style_hash, script_hash = _compute_csp_hash(style), _compute_csp_hash(script)
        parts = _load_template().generate(
            sources=sources,
            first_time=first_time,
            last_time=last_time,
            filter_options=mask_text(filter_options),
            findings=findings,
            chains=_split_chains(findings),
            severity_counts=Counter(finding.finding_type.severity for finding in findings),
            ignored_counts=self._diagnosis.ignored_counts,
            problems=problems,
            total=statistics.build_record((), statistics.compute_total()),
            methods=statistics.to_records(),
            timelines=self._timelines,
            calls=self._calls,
            data=self._encode_data(first_time, last_time),
            style=Markup(style),
            script=Markup(script),
            policy=f"default-src 'none'; style-src {style_hash}; script-src {script_hash}",
        )
        return b"".join(map(str.encode, parts))

    def _classify_result(self, result: CallOrNotice) -> bool | None:
        """Return whether `--failures` selects `result`, or None if the diagnosis's filter rejects it."""
        if not self._diagnosis.matches_filter(result, None):
            return None
        if type(result) is Call and not may_report_failure(result, self._diagnosis.read_events(result)):
            return False
        return self._is_failure(result)

    def _extend_time_range(self, results: list[CallOrNotice]) -> None:
        times = [result.time for result in results]
        self._first_time, self._last_time = min([self._first_time, *times]), max([self._last_time, *times])

    def _encode_data(self, first_time: float, last_time: float) -> str:
        """Return the compressed JSON that the scripts read as `data`."""
        data = {
            "first_time": first_time,
            "last_time": last_time,
            "utc_offset": time.localtime(first_time).tm_gmtoff,
            "findings": list(map(_build_finding_record, self._diagnosis.get_findings())),
            "time_series": self._time_series.to_dict(),
            "applications": self._timelines.to_records(),
            "calls": self._calls.to_dict(),
        }
        return compress_to_base64(orjson.dumps(data))


def _split_chains(findings: list[Finding]) -> list[list[Finding]]:
    """Return one list for each root cause in `findings`, with the consequences that follow it."""
    chains: list[list[Finding]] = []
    for finding in findings:
        if finding.caused_by is None:
            chains.append([])
        chains[-1].append(finding)
    return chains


def _build_finding_record(finding: Finding) -> dict[str, Any]:
    """Return what the scripts need to link to `finding` and to mark its evidence."""
    example = finding.example
    return {
        "id": f"finding-{finding.id}",
        "title": finding.finding_type.title,
        "severity": finding.finding_type.severity.name.lower(),
        "summary": example.summary,
        "message": example.message,
        "exit_status": example.exit_status,
        "time": example.evidence[0].time,
        "applications": list(finding.ids["applications"]),
        "containers": list(finding.ids["containers"]),
        "evidence": list(map(_format_row_id, finding.evidence)),
    }


def _format_row_id(result: CallOrNotice) -> str:
    """Return the element id of the row of `result`, as `getRowId` of calls.js does."""
    packet_number, call_id = get_row_key(result)
    return f"notice-{packet_number}" if call_id is None else f"call-{packet_number}-{call_id}"


def _read_asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


def _escape_lines(text: str) -> str:
    """Escape the unprintable characters of `text`, except line breaks."""
    return "\n".join(map(escape_unprintable, text.strip("\n").expandtabs(4).split("\n")))


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "printable": escape_unprintable,
        "printable_lines": _escape_lines,
        "citation": build_citation,
        "row_id": _format_row_id,
        "format_time": formatting.format_time,
        "format_count": formatting.format_count,
        "format_duration": lambda seconds: "-" if seconds is None else formatting.format_duration(seconds),
        "format_size": formatting.format_size,
        "format_number": "{:,}".format,
    }
    return environment.from_string(_read_asset("page.html"), {"Severity": Severity})
