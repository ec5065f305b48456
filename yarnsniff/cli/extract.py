"""The `extract` command."""

import os
import stat
import sys
from dataclasses import replace

import click

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.cli.cluster_input import CLUSTER_OPTION, is_cluster_input, read_cluster, reject_options
from yarnsniff.cli.console import write_stdout
from yarnsniff.cli.options import DISPLAY_FILTER_OPTION, JOBS_OPTION, ReadOptions, add_read_options
from yarnsniff.cli.output import open_output_file
from yarnsniff.cli.session_input import APP_OPTION, SOURCES_ARGUMENT, read_session
from yarnsniff.replay.cluster import file_format as cluster_format
from yarnsniff.replay.cluster.anonymization import anonymize_cluster
from yarnsniff.replay.cluster.description import describe_cluster
from yarnsniff.replay.session.anonymization import anonymize as anonymize_session
from yarnsniff.replay.session.file_format import iter_lines
from yarnsniff.text import escape_unprintable


@click.command()
@APP_OPTION
@CLUSTER_OPTION
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="-",
    help="The session file to write.  [default: standard output]",
)
@click.option("--anonymize", is_flag=True, help="Also rename users, hosts, queues and paths.")
@click.option(
    "--keep-commands",
    is_flag=True,
    help="Keep containers' commands and environments unmasked, for `replay --real-commands`.",
)
@add_read_options(SOURCES_ARGUMENT, DISPLAY_FILTER_OPTION, filters=("since", "until"))
@JOBS_OPTION
def command(
    options: ReadOptions,
    app: str | None,
    is_cluster: bool,
    output: str,
    anonymize: bool,
    keep_commands: bool,
    jobs: int | None,
) -> None:
    """Write one session to an editable file without secrets.

    The file is JSON Lines, one call per line. It contains no token, key or credential, and can be replayed.
    """
    if anonymize and keep_commands:
        raise click.UsageError("--anonymize cannot be combined with --keep-commands")
    if is_cluster_input(options, is_cluster):
        reject_options("cannot be combined with --cluster", app=app, keep_commands=keep_commands)
        cluster = read_cluster(options, jobs)
        lines = cluster_format.iter_lines(anonymize_cluster(cluster) if anonymize else cluster)
        summary = describe_cluster(cluster)
    else:
        session = read_session(options, app, keep_commands, scrub_file=True, jobs=jobs)
        lines = iter_lines(anonymize_session(session) if anonymize else session)
        call_count, duration = format_count(len(session.steps), "call"), format_duration(session.steps[-1].at)
        summary = f"{session.attempt or 'One session'}: {call_count} over {duration}"
    if output == "-" and sys.stdout.isatty():
        for line in lines:
            write_stdout(f"{escape_unprintable(line[:-1].decode())}\n".encode())
    else:
        with open_output_file(output, replace(options, show_secrets=keep_commands), is_session=True) as file:
            if keep_commands and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fchmod(file.fileno(), 0o600)  # standard output may be redirected to a file
            file.writelines(lines)
    destination = "" if output == "-" else f", written to {output}"
    click.echo(escape_unprintable(summary + destination), err=True)
