"""The arguments and options that all commands which read calls share."""

import functools
import gc
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from yarnsniff.capture import Batch, CaptureFiles, PacketSource
from yarnsniff.capture.clocks import COMPRESSION_SUFFIX
from yarnsniff.capture.inputs import InputFile, InputFiles, resolve_input_files

if TYPE_CHECKING:  # `read` scans its input while it imports the dissector
    from yarnsniff.dissect import CallFilter, CallReader, Dissector
    from yarnsniff.dissect.exchange import OwnerExchange
    from yarnsniff.dissect.parallel import MessageCallback, ParallelCallReader
    from yarnsniff.dissect.reducer import ShardReducer

_MAX_DEFAULT_JOBS = 8  # more would wait for the packet reader
_MAX_DEFAULT_REPLICAS = 4  # each receives every segment
_MIN_BYTES_PER_JOB = 4 << 20
_COMPRESSION_RATIO = 6  # of gzip on RPC traffic

CommandFunction = Callable[..., Any]
CommandDecorator = Callable[[CommandFunction], CommandFunction]

_FILTERS = {
    "app": {"metavar": "ID", "multiple": True, "help": "Only this application, or its last number."},
    "container": {"metavar": "ID", "multiple": True, "help": "Only calls that name this container."},
    "method": {"metavar": "NAME", "multiple": True, "help": "Only this method; * is a wildcard."},
    "protocol": {"metavar": "TEXT", "multiple": True, "help": "Only protocols whose name contains this."},
    "user": {"metavar": "NAME", "multiple": True, "help": "Only this user."},
    "host": {
        "metavar": "ADDRESS",
        "multiple": True,
        "help": "Client or server: address, network, IP:PORT or :PORT.",
    },
    "errors": {"is_flag": True, "help": "Only calls that failed or got no response."},
    "failures": {"is_flag": True, "help": "As --errors, and also failures reported under status SUCCESS."},
    "where": {"metavar": "EXPR", "multiple": True, "help": "Only records that match a JMESPath expression."},
    "slower_than": {"metavar": "DURATION", "help": "Only calls that took longer, such as 250ms or 2s."},
    "since": {"metavar": "TIME", "help": "From this time: 2024-05-01T14:30, 14:30:05, or as in a log."},
    "until": {"metavar": "TIME", "help": "Up to this time; a date includes that whole day."},
}

CAPTURES_ARGUMENT = click.argument("captures", metavar="CAPTURE...", nargs=-1, required=True)
DISPLAY_FILTER_OPTION = click.option(
    "-Y", "display_filter", metavar="FILTER", help="Read only packets that match a Wireshark display filter."
)
SCHEMA_OPTION = click.option(
    "--schema", metavar="FILE", help="Decode with a schema from `yarnsniff schema import`."
)
DECRYPT_OPTION = click.option(
    "--decrypt", is_flag=True, help="Decrypt the RPC of a cluster without Kerberos."
)
KEYTAB_OPTION = click.option(
    "--keytab", "keytabs", metavar="FILE", multiple=True, help="A server's keytab, to read encrypted RPC."
)
SHOW_SECRETS_OPTION = click.option(
    "--show-secrets", is_flag=True, help="Do not mask tokens, keys and passwords."
)
JOBS_OPTION = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    help="Worker processes.  [default: the cores, for a large input]",
)
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")


@dataclass(frozen=True)
class ReadOptions:
    captures: Sequence[str] = ()
    display_filter: str | None = None
    schema: str | None = None
    keytabs: Sequence[str] = ()
    decrypt: bool = False
    show_secrets: bool = False
    call_filter: CallFilter | None = None

    @functools.cached_property
    def input_files(self) -> InputFiles:
        return resolve_input_files(self.captures)

    def create_dissector(
        self,
        on_message: MessageCallback | None = None,
        exchange: OwnerExchange | None = None,
    ) -> Dissector:
        from yarnsniff.dissect import Dissector
        from yarnsniff.schema import load_schema_file

        gc.freeze()
        return Dissector(
            schema=load_schema_file(self.schema) if self.schema else None,
            show_secrets=self.show_secrets,
            keytabs=self.keytabs,
            decrypt=self.decrypt,
            on_message=on_message,
            owner_exchange=exchange,
        )

    def open_reader(
        self, on_message: MessageCallback | None = None, keep_packets: bool = False
    ) -> CallReader:
        from yarnsniff.dissect import CallReader

        source = CaptureFiles(self.captures, keep_packets, self.display_filter)
        return CallReader(source, self.create_dissector(on_message), self.call_filter)

    def open_parallel_reader[Part, Totals](
        self,
        jobs: int | None,
        create_reducer: Callable[[], ShardReducer[Part, Totals]],
        encode_packets: Callable[[Batch], bytes] | None = None,
    ) -> ParallelCallReader[Part, Totals]:
        from yarnsniff.dissect import CallReader
        from yarnsniff.dissect.parallel import ParallelCallReader

        files = self.input_files

        def open_reader(
            on_message: MessageCallback | None, source: PacketSource | None, exchange: OwnerExchange
        ) -> CallReader:
            keep_packets = encode_packets is not None
            source = source or CaptureFiles(files, keep_packets, self.display_filter, not keep_packets)
            return CallReader(source, self.create_dissector(on_message, exchange), self.call_filter)

        needs_replicas = any(file.size is None for file in files)
        job_count = _choose_job_count(
            jobs, files, _MAX_DEFAULT_REPLICAS if needs_replicas else _MAX_DEFAULT_JOBS
        )
        return ParallelCallReader(open_reader, job_count, create_reducer, needs_replicas, encode_packets)


def _choose_job_count(jobs: int | None, files: list[InputFile], max_default: int) -> int:
    """Return the number of workers: `jobs` if it is given, and otherwise by the size of `files`."""
    if not hasattr(os, "fork"):
        return 1
    size_limit = 1 + sum(map(_estimate_capture_size, files)) // _MIN_BYTES_PER_JOB
    return jobs or min(os.process_cpu_count() or 1, max_default, size_limit)


def _estimate_capture_size(file: InputFile) -> int:
    """Return the likely size of `file` once it is decompressed. A pipe counts as large."""
    if file.size is None:
        return _MAX_DEFAULT_JOBS * _MIN_BYTES_PER_JOB
    return file.size * (_COMPRESSION_RATIO if COMPRESSION_SUFFIX.search(file.name) else 1)


def add_read_options(
    *extra_options: CommandDecorator, filters: Sequence[str] = tuple(_FILTERS)
) -> CommandDecorator:
    """Add the filters, the decoding options and `extra_options` to a command, as one `ReadOptions`."""

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def invoke(**parameters: Any) -> Any:
            gc.set_threshold(200_000, 20, 20)  # reading makes millions of objects, and almost no cycles
            call_filter = _create_filter({name: parameters.pop(name) for name in filters})
            shared = {
                name: parameters.pop(name) for name in ReadOptions.__dataclass_fields__ if name in parameters
            }
            return command(ReadOptions(**shared, call_filter=call_filter), **parameters)

        options = [_create_filter_option(name, _FILTERS[name]) for name in filters]
        decorated: CommandFunction = invoke
        for option in reversed([*options, *extra_options, SCHEMA_OPTION, KEYTAB_OPTION, DECRYPT_OPTION]):
            decorated = option(decorated)
        return decorated

    return decorate


def _create_filter(values: dict[str, Any]) -> CallFilter | None:
    """Return the filter for the `values` of the filter options, or None if none of them was given."""
    if all(value in (None, False, ()) for value in values.values()):
        return None
    from yarnsniff.dissect import CallFilter

    return CallFilter(**values)


def format_filter_options() -> str:
    """Return the filters of the running command as they are written in a shell, or "" without any."""
    context = click.get_current_context()
    arguments: list[str] = []
    for option in context.command.params:
        if option.name in (*_FILTERS, "display_filter") and (values := context.params[option.name]):
            for value in values if isinstance(values, tuple) else [values]:
                arguments += [option.opts[0]] if value is True else [option.opts[0], value]
    return shlex.join(arguments)


def _create_filter_option(name: str, settings: Any) -> CommandDecorator:
    return click.option(f"--{name.replace('_', '-')}", name, **settings)
