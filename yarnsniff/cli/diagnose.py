"""The `diagnose` command."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import click

from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.formatting import format_time
from yarnsniff.analyze.pipeline import CallPipeline
from yarnsniff.capture import CaptureFiles
from yarnsniff.cli.console import print_summary, write_stdout
from yarnsniff.cli.formatters.findings import format_diagnosis_summary, render_finding
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    JSON_OPTION,
    ReadOptions,
    add_read_options,
    format_filter_options,
)
from yarnsniff.cli.output import open_output_file
from yarnsniff.cli.pipeline_input import iter_steps, run_pipeline
from yarnsniff.errors import YarnsniffError


@click.command()
@click.option(
    "--html", metavar="FILE", help="Also write one self-contained page, safe to attach to a ticket."
)
@JSON_OPTION
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION)
@JOBS_OPTION
def command(options: ReadOptions, html: str | None, as_json: bool, jobs: int | None) -> None:
    """Report failures, each root cause above its consequences. Exits with 1 if there are findings.

    The filters select among the findings: every call is still analyzed.
    """
    if html == "-" and as_json:
        raise YarnsniffError("--html - and --json would both write to standard output")
    with nullcontext() if html is None else open_output_file(html, options) as page_file:
        run_diagnosis = partial(_run_diagnosis, options, page_file)
        diagnosis, reader = run_pipeline(replace(options, call_filter=None), jobs, run_diagnosis)
    findings = diagnosis.get_findings()
    dates = {
        format_time(time, "%x") for finding in findings for time in (finding.first_time, finding.last_time)
    }
    include_date = len(dates) > 1
    if html != "-":
        write_stdout(b"".join(render_finding(finding, as_json, include_date) for finding in findings))
    print_summary(reader.source.counters, reader.account)
    click.echo(format_diagnosis_summary(findings, diagnosis.ignored_counts, not reader.problems), err=True)
    sys.exit(1 if findings else 0)


def _run_diagnosis(options: ReadOptions, page_file: IO[bytes] | None, pipeline: CallPipeline) -> Diagnosis:
    """Return the finished diagnosis. With `page_file`, also write the HTML report to it."""
    assert isinstance(pipeline.reader.source, CaptureFiles)
    diagnosis = Diagnosis(
        options.call_filter,
        is_capture_complete=not options.display_filter,
        coverage=pipeline.reader.source.coverage,
        read_events=pipeline.offload_events(),
    )
    report = None
    if page_file:
        from yarnsniff.analyze.report.html_report import HtmlReport

        report = HtmlReport(diagnosis, pipeline.offload)
    for results in iter_steps(pipeline):
        (report or diagnosis).feed(results)
    diagnosis.finish(pipeline.parallel_reader.current_time)
    if report and page_file:
        sources = [Path(name).name for name in options.captures]
        page_file.write(report.render(sources, pipeline.reader.problems, format_filter_options()))
    return diagnosis
