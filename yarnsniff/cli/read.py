"""The `read` command."""

import click

from yarnsniff.capture.plan import plan_in_background
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    JSON_OPTION,
    SHOW_SECRETS_OPTION,
    ReadOptions,
    add_read_options,
)


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Show each call's bodies as a tree.")
@JSON_OPTION
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION, SHOW_SECRETS_OPTION)
@JOBS_OPTION
def command(options: ReadOptions, verbose: bool, as_json: bool, jobs: int | None) -> None:
    """List and decode the calls in captures.

    A CAPTURE is a pcap or pcapng file, compressed or not, a directory of them, or - for standard input.
    Several are read as one stream, in time order.
    """
    with plan_in_background(options.input_files):
        from yarnsniff.cli.call_output import print_calls  # takes about as long as scanning 150 MB
    print_calls(options, verbose, as_json, jobs)
