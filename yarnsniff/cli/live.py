"""The `live` command."""

import re
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from yarnsniff.capture import CaptureCounters
from yarnsniff.cli.console import print_summary, write_stdout
from yarnsniff.cli.formatters.call_list import CallFormatter
from yarnsniff.cli.formatters.findings import render_finding
from yarnsniff.cli.options import (
    JSON_OPTION,
    SHOW_SECRETS_OPTION,
    CommandDecorator,
    ReadOptions,
    add_read_options,
)
from yarnsniff.dissect import CallFilter, DissectionCounters
from yarnsniff.dissect.filters import parse_duration
from yarnsniff.errors import YarnsniffError
from yarnsniff.live.monitor import (
    LiveMonitor,
    MonitorObserver,
    MonitorUpdate,
    create_diagnosis,
    create_diagnosis_observer,
)
from yarnsniff.live.privileges import drop_privileges, find_user
from yarnsniff.live.recorder import FlightRecorder, RecorderSettings
from yarnsniff.live.triggers import RecorderObserver
from yarnsniff.text import escape_unprintable

_SIZE_UNITS = {"k": 10, "m": 20, "g": 30, "t": 40}
_MAX_BUFFER_SIZE = 1 << 30
_RECORDER_OPTIONS = ("triggers", "before", "after", "ring_size", "saved_size")


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt])(?:i?b)?", text.strip().lower())
    size = int(float(match[1]) * (1 << _SIZE_UNITS[match[2]])) if match else 0
    if size < 1 << 20:
        raise YarnsniffError(f"{text!r} is not a size like 500M or 2G, of at least 1M")
    return size


def _create_size_option(name: str, default: str, help: str) -> CommandDecorator:
    return click.option(name, metavar="SIZE", type=_parse_size, default=default, show_default=True, help=help)


def _create_duration_option(name: str, default: str | None, help: str) -> CommandDecorator:
    return click.option(
        name, metavar="DURATION", type=parse_duration, default=default, show_default=True, help=help
    )


@click.command()
@click.option(
    "-i",
    "--interface",
    "interfaces",
    metavar="IFACE",
    multiple=True,
    required=True,
    help="Interface to capture on, or `any`. Can be repeated.",
)
@click.option(
    "-f",
    "--filter",
    "capture_filter",
    metavar="BPF",
    help="A kernel filter, as for tcpdump.  [default: TCP and tunnels]",
)
@click.option("-p", "--no-promiscuous", is_flag=True, help="Only packets addressed to this host.")
@_create_size_option("--buffer", "64M", "The kernel's buffer, for all interfaces together.")
@click.option("--run-as", metavar="USER", help="Drop root privileges once the interfaces are open.")
@click.option("-c", "--count", type=click.IntRange(min=1), metavar="N", help="Stop after this many calls.")
@_create_duration_option("--duration", None, "Stop after this long.")
@_create_duration_option("--overdue", "10s", "Show a call as WAITING after this long.")
@click.option("-v", "--verbose", is_flag=True, help="Show each call's bodies as a tree.")
@JSON_OPTION
@click.option("-q", "--quiet", is_flag=True, help="Do not list calls.")
@click.option("--findings", is_flag=True, help="Print what `diagnose` would find, as it happens.")
@click.option(
    "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback unless HOST is given."
)
@click.option("--top", is_flag=True, help="A refreshing view by method, application and client.")
@click.option(
    "--record",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep a ring of RPC packets here, and save those around each trigger.",
)
@click.option(
    "--trigger",
    "triggers",
    type=click.Choice(["error", "slow", "finding", "match"]),
    multiple=True,
    help="What makes the recorder save.  [default: match if there are filters, else error and slow]",
)
@_create_duration_option("--before", "5m", "How much to save before a trigger.")
@_create_duration_option("--after", "2m", "How much to save after it.")
@_create_size_option("--ring-size", "1G", "Maximum size of the ring on disk.")
@_create_size_option("--saved-size", "10G", "Maximum size of all saved captures. They are never deleted.")
@add_read_options(SHOW_SECRETS_OPTION)
def command(options: ReadOptions, /, **parameters: Any) -> None:
    """List and decode the calls on network interfaces, as they complete.

    Needs root or CAP_NET_RAW. Ctrl-C or SIGTERM ends it with a summary.
    With --record, SIGUSR1 saves a capture at once.
    """
    _validate_parameters(parameters)
    user = find_user(parameters["run_as"]) if parameters["run_as"] else None
    interfaces = [name for names in parameters["interfaces"] for name in names.split(",")]
    # Importing scapy is slow, and --help does not need it.
    from yarnsniff.capture.live import LiveCapture

    source = LiveCapture(
        interfaces,
        parameters["capture_filter"],
        parameters["buffer"],
        not parameters["no_promiscuous"],
        bool(parameters["record"]),
    )
    recorder = _create_recorder(parameters, source.counters) if parameters["record"] else None
    dissector = options.create_dissector(recorder.on_message if recorder else None)
    monitor = LiveMonitor(
        source,
        dissector,
        options.call_filter or CallFilter(),
        parameters["overdue"],
        parameters["count"],
        _print_status,
    )
    formatter = CallFormatter(parameters["as_json"], parameters["verbose"])
    observers = [
        *_create_analysis_observers(parameters, options, source.counters, dissector.counters),
        *_create_output_observers(parameters, options, recorder, formatter),
    ]
    top = None
    if parameters["top"]:
        from yarnsniff.cli.formatters.top_view import TopView

        observers.append(top := TopView(", ".join(interfaces)))
    if user:
        drop_privileges(user)
    with ExitStack() as stack:
        for context in (recorder, top):
            if context:
                stack.enter_context(context)
        _stop_on_signals(source.stop)
        if parameters["duration"] is not None:
            source.stop(delay=parameters["duration"])
        _print_status(f"listening on {', '.join(interfaces)}")
        for update in monitor.iter_updates():
            for observe in observers:
                observe(update)
    print_summary(
        source.counters,
        dissector.counters,
        monitor.selected_count if options.call_filter else None,
        formatter.failed_connections,
    )
    _print_status(f"{source.drop_count:,} packets dropped by the kernel")
    if source.error:
        raise source.error


def _create_analysis_observers(
    parameters: dict[str, Any],
    options: ReadOptions,
    capture_counters: CaptureCounters,
    counters: DissectionCounters,
) -> list[MonitorObserver]:
    """Return the observers that compute findings and metrics, and start the metrics server."""
    if not (parameters["findings"] or parameters["metrics"] or "finding" in parameters["triggers"]):
        return []
    diagnosis = create_diagnosis(options.call_filter)
    observers = [create_diagnosis_observer(diagnosis)]
    if parameters["metrics"]:
        from yarnsniff.live.metrics.server import create_metrics, start_server

        registry, metric_observers = create_metrics(diagnosis, capture_counters, counters)
        observers += metric_observers
        _print_status(f"serving metrics at {start_server(parameters['metrics'], registry)}")
    return observers


def _create_output_observers(
    parameters: dict[str, Any],
    options: ReadOptions,
    recorder: FlightRecorder | None,
    formatter: CallFormatter,
) -> list[MonitorObserver]:
    """Return the observers in calling order. The recorder precedes the output, which can block."""
    observers: list[MonitorObserver] = []
    if recorder:
        triggers = parameters["triggers"] or (("match",) if options.call_filter else ("error", "slow"))
        match_normal_errors = bool(parameters["triggers"]) or not click.get_current_context().params["errors"]
        observers.append(
            observer := RecorderObserver(recorder, triggers, parameters["overdue"], match_normal_errors)
        )
        signal.signal(signal.SIGUSR1, lambda *_: observer.request_save())
    if not parameters["quiet"] and not parameters["top"]:
        observers.append(_create_call_printer(formatter, parameters["as_json"]))
    if parameters["findings"]:
        observers.append(_create_finding_printer(parameters["as_json"], is_compact=parameters["top"]))
    return observers


def _create_recorder(parameters: dict[str, Any], counters: CaptureCounters) -> FlightRecorder:
    settings = RecorderSettings(
        parameters["before"], parameters["after"], parameters["ring_size"], parameters["saved_size"]
    )
    return FlightRecorder(parameters["record"], settings, _print_status, counters.problems)


def _validate_parameters(parameters: dict[str, Any]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        is_set = context.get_parameter_source(str(option.name)) is not click.core.ParameterSource.DEFAULT
        if option.name in _RECORDER_OPTIONS and is_set and not parameters["record"]:
            raise YarnsniffError(f"{option.opts[0]} needs --record DIR")
    if parameters["top"] and (parameters["as_json"] or parameters["verbose"]):
        raise YarnsniffError("--top cannot be combined with --json or -v")
    if parameters["buffer"] > _MAX_BUFFER_SIZE:
        raise YarnsniffError("--buffer can be at most 1G")


def _create_call_printer(formatter: CallFormatter, as_json: bool) -> MonitorObserver:
    def print_calls(update: MonitorUpdate) -> None:
        write_stdout(b"".join(formatter.render(update.selected_results)))
        for call in update.overdue_calls:
            # With --json, stdout has exactly one record for each call.
            click.echo(formatter.format_line(call, "WAITING"), nl=False, err=as_json)

    return print_calls


def _create_finding_printer(as_json: bool, is_compact: bool) -> MonitorObserver:
    def print_findings(update: MonitorUpdate) -> None:
        for finding in update.findings:
            if is_compact:
                _print_status(f"{finding.finding_type.severity.name} {finding.example.summary}")
            else:
                write_stdout(render_finding(finding, as_json, include_date=True))

    return print_findings


def _print_status(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr, flush=True)  # click.echo would bypass the top view


def _stop_on_signals(stop: Callable[[], None]) -> None:
    def handle(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)  # a second signal ends a run whose output is blocked
        stop()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # `nohup` ignores it
        signal.signal(signal.SIGHUP, handle)
