"""Formats findings as terminal text or as JSON Lines."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import click
import orjson

from yarnsniff.analyze.findings import Finding, Severity
from yarnsniff.analyze.formatting import format_count, format_time
from yarnsniff.cli.console import should_use_color
from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.text import escape_unprintable

_COLORS = {Severity.CRITICAL: "bright_red", Severity.ERROR: "red", Severity.WARNING: "yellow"}
_MAX_ID_COUNT = 3
_MAX_PACKET_COUNT = 3
_INDENT = " " * 9


def render_finding(finding: Finding, as_json: bool = False, include_date: bool = False) -> bytes:
    """Return `finding` as one JSON line or as a block of text, with a trailing newline."""
    if as_json:
        return orjson.dumps(finding.to_dict(), option=orjson.OPT_APPEND_NEWLINE)
    finding_type = finding.finding_type
    severity = click.style(f"{finding_type.severity.name:<8}", fg=_COLORS[finding_type.severity], bold=True)
    if finding.caused_by:
        severity = click.style("leads to", dim=True)
    title = click.style(finding_type.title + (f" x{finding.count:,}" if finding.count > 1 else ""), bold=True)
    evidence = click.style(f"({escape_unprintable(_format_evidence(finding.evidence))})", dim=True)
    lines = [f"{severity} {title}  {_format_time_range(finding, include_date)}  {evidence}"]
    for label, text in _iter_details(finding):
        first, *rest = _wrap_text(text)
        lines += [click.style(f"{label:>8} ", dim=True) + first.lstrip(), *rest]
    output = "".join(f"{line}\n" for line in lines)
    return (output if should_use_color() else click.unstyle(output)).encode()


def format_diagnosis_summary(
    findings: Sequence[Finding], ignored_counts: Counter[str], all_decoded: bool
) -> str:
    """Return the finding counts by severity and the ignored errors, for standard error."""
    counts = Counter(finding.finding_type.severity for finding in findings)
    parts = ", ".join(
        f"{counts[severity]} {severity.name.lower()}" for severity in Severity if counts[severity]
    )
    empty_summary = "No findings." if all_decoded else "No findings in what was decoded."
    lines = [f"{format_count(len(findings), 'finding')}: {parts}" if findings else empty_summary]
    if ignored_counts:
        lines += [
            "Ignored:",
            *(f"  {count:,}  {escape_unprintable(text)}" for text, count in ignored_counts.items()),
        ]
    return "\n".join(lines)


def _iter_details(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line below the title."""
    other_ids = ", ".join(
        _format_ids(name, [_add_executor_id(each, finding) for each in ids])
        for name, ids in finding.get_other_ids().items()
    )
    yield "", finding.example.summary + (f" Also {other_ids}." if other_ids else "")
    cause = finding.caused_by
    if finding.diagnostics_excerpt and not (cause and cause.example.message == finding.example.message):
        yield "message", finding.diagnostics_excerpt
    if not cause:
        yield "action", finding.advice


def _add_executor_id(identifier: str, finding: Finding) -> str:
    executor_id = finding.executor_ids.get(identifier)
    return f"{identifier} (executor {executor_id})" if executor_id else identifier


def _format_ids(name: str, ids: Sequence[str]) -> str:
    return ", ".join(ids) if len(ids) <= _MAX_ID_COUNT else f"{ids[0]} and {len(ids) - 1:,} more {name}"


def _format_evidence(evidence: Sequence[CallOrNotice]) -> str:
    first = evidence[0]
    call_text = f"{first.method or 'call'} #{first.call_id}, " if isinstance(first, Call) else ""
    packets = ", ".join(str(result.packet_number) for result in evidence[:_MAX_PACKET_COUNT])
    if len(evidence) > _MAX_PACKET_COUNT:
        packets += ", ..."
    return f"{call_text}packet{'s' * (len(evidence) > 1)} {packets}"


def _format_time_range(finding: Finding, include_date: bool) -> str:
    time_format = "%Y-%m-%d %H:%M:%S" if include_date else "%H:%M:%S"
    first, last = format_time(finding.first_time, time_format), format_time(finding.last_time, time_format)
    return first if first == last else f"{first} to {last}"


def _wrap_text(text: str) -> list[str]:
    """Return `text` as indented lines. It is wrapped only on a terminal, so that grep matches sentences."""
    if not sys.stdout.isatty():
        return [_INDENT + escape_unprintable(text)]
    width = max(shutil.get_terminal_size().columns, 40)
    return textwrap.wrap(
        escape_unprintable(text),
        width,
        initial_indent=_INDENT,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
