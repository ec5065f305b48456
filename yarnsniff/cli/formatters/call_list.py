"""Formats calls as text lines, optionally with a tree of their bodies, or as JSON Lines."""

from functools import lru_cache
from typing import Any

import click

from yarnsniff.analyze.formatting import format_time
from yarnsniff.cli.console import ConnectionFailureCounter, should_use_color
from yarnsniff.cli.formatters.call_tree import CallTreeFormatter
from yarnsniff.dissect import Call, CallOrNotice, Notice, NoticeKind
from yarnsniff.dissect.call import group_calls
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.text import escape_unprintable

_STATUS_COLORS = {"SUCCESS": "green", "ERROR": "red", "FATAL": "bright_red", "NO_RESPONSE": "yellow"}
_METHOD_WIDTH, _STATUS_WIDTH = 25, 11
_NO_LATENCY = f"{'-':>8}"
_format_time_cached = lru_cache(maxsize=256)(format_time)
_FRACTIONS = [f".{milliseconds:03d}" for milliseconds in range(1000)]


class CallFormatter:
    """Formats calls and notices, and counts them for the summary."""

    def __init__(self, as_json: bool = False, verbose: bool = False) -> None:
        self._as_json, self._verbose = as_json, verbose
        self._use_color = should_use_color()
        self._format_columns_cached = lru_cache(maxsize=16384)(self._format_columns)
        self._tree_formatter = CallTreeFormatter(self._use_color)
        self.call_count = 0
        self.failed_connections = ConnectionFailureCounter()

    def render(self, results: list[CallOrNotice]) -> list[bytes]:
        """Return the output for each result. It is empty for a notice that is not listed."""
        format_call = (
            Call.to_json if self._as_json else self._format_tree if self._verbose else self.format_line
        )
        # Calls of one operation run the same code, so formatting them together is a tenth faster.
        outputs = {call: format_call(call) for calls in group_calls(results).values() for call in calls}
        self.call_count += len(outputs)
        return [
            outputs[result] if isinstance(result, Call) else self._format_notice(result) for result in results
        ]

    def format_line(self, call: Call, status: str | None = None) -> bytes:
        """Return the line for `call`. `status` overrides that of a pending call."""
        connection, operation, time = call.connection, call.operation, call.time
        request, response = call.rpc_request, call.rpc_response
        if request and response and response.body is not None and request.body is not None:
            # Fast path: the call succeeded, and both bodies are complete.
            summary, status = operation.summarize(call), "SUCCESS"
        else:
            summary, status = call.summary, status or call.status
            if (problem := call.problem) and not operation.problem:
                summary = f"{summary} ({problem})" if summary else f"({problem})"
        if application := connection.application or operation.find_application(call):
            summary = f"{application}  {summary}" if summary else application
        latency = (
            _format_latency(round((call.end_time - time) * 1e4)) if request and response else _NO_LATENCY
        )
        columns = self._format_columns_cached(connection.client, connection.server, operation.method, status)
        timestamp = _format_timestamp(int(time * 1e3))
        return f"{timestamp} {latency}  {columns} {escape_unprintable(summary)}\n".encode()

    def _format_notice(self, notice: Notice) -> bytes:
        if self._as_json:
            self.failed_connections.record(notice)
            return notice.to_json() if notice.is_record else b""
        if notice.kind is NoticeKind.REFUSED:  # any port can refuse; `diagnose` reports the relevant ones
            return b""
        status = "FATAL" if notice.is_record else "-"
        columns = self._format_columns_cached(notice.client, notice.server, f"({notice.kind})", status)
        detail = escape_unprintable(describe_failure(notice.exception, notice.detail))
        return f"{_format_timestamp(int(notice.time * 1e3))} {_NO_LATENCY}  {columns} {detail}\n".encode()

    def _format_columns(self, client: str, server: str, method: str | None, status: str) -> str:
        width = 28 if client.startswith("[") else 21
        addresses = self._apply_style(f"{client:>{width}} > {server:<{width}}", dim=True)
        name = self._apply_style(f"{escape_unprintable(method or '?'):<{_METHOD_WIDTH}}", bold=True)
        styled_status = self._apply_style(
            f"{status:<{_STATUS_WIDTH}}", fg=_STATUS_COLORS.get(status, "yellow")
        )
        return f"{addresses} {name} {styled_status}"

    def _format_tree(self, call: Call) -> bytes:
        return self.format_line(call) + self._tree_formatter.format_call(call)

    def _apply_style(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._use_color else text


@lru_cache(maxsize=4096)
def _format_latency(tenths_of_ms: int) -> str:
    return f"{max(tenths_of_ms, 0) / 10:6.1f}ms" if tenths_of_ms < 100_000 else f"{tenths_of_ms / 1e4:7.1f}s"


def _format_timestamp(milliseconds: int) -> str:
    return _format_time_cached(milliseconds // 1000) + _FRACTIONS[milliseconds % 1000]
