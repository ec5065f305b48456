"""The `serve` command."""

import asyncio
import dataclasses
import getpass
import shlex
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape

import click
import orjson

from yarnsniff.analyze.formatting import format_count, format_time, get_simple_class_name
from yarnsniff.cli.console import print_problem_counts, write_stdout
from yarnsniff.cli.options import JSON_OPTION, ReadOptions, add_read_options
from yarnsniff.cli.output import open_output_file
from yarnsniff.cli.replay_options import parse_speed
from yarnsniff.cli.session_input import APP_OPTION, SOURCES_ARGUMENT, read_session
from yarnsniff.replay.api import run_interruptible
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.server import Exchange, Server, ServerPorts
from yarnsniff.replay.server.dispatcher import PORT_NAMES
from yarnsniff.replay.server.server import LOOPBACK
from yarnsniff.replay.target import Address
from yarnsniff.text import escape_unprintable
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import DefaultPort

_PORT = click.IntRange(0, 65535)
_MAX_CAUSE_COUNT = 20
_ADDRESS_PROPERTIES = (  # in the order of `ServerPorts`
    "yarn.resourcemanager.address",
    "yarn.resourcemanager.scheduler.address",
    "yarn.nodemanager.localizer.address",
)


@click.command()
@APP_OPTION
@click.option(
    "--listen",
    metavar="HOST[:PORT]",
    default=f"{LOOPBACK}:{DefaultPort.CLIENT}",
    show_default=True,
    help="The address, and the RM's client port. With port 0, all ports are ephemeral.",
)
@click.option("--scheduler-port", type=_PORT, metavar="PORT", help=f"[default: {DefaultPort.SCHEDULER}]")
@click.option("--localizer-port", type=_PORT, metavar="PORT", help=f"[default: {DefaultPort.LOCALIZER}]")
@click.option(
    "--speed", metavar="N|max", default="1", show_default=True, help="Multiple of the recorded speed."
)
@click.option(
    "--token-file", metavar="FILE", help="Where to write the AM's token.  [default: a temporary file]"
)
@JSON_OPTION
@add_read_options(SOURCES_ARGUMENT, filters=("since", "until"))
def command(
    options: ReadOptions,
    app: str | None,
    listen: str,
    scheduler_port: int | None,
    localizer_port: int | None,
    speed: str,
    token_file: str | None,
    as_json: bool,
) -> None:
    """Respond as the recorded ResourceManager and NodeManagers did, until Ctrl-C.

    Connect your own AM to it to debug that AM against an incident, without a cluster. Nothing is launched,
    and no recorded token is served. Each call is printed, including those without a recorded response.

    Exit codes: 0 every call had a response, 1 some had none, 2 error.
    """
    if token_file in ("", "-"):
        raise click.UsageError(f"--token-file requires a file name, got {token_file!r}")
    address, replay_options = (
        Address.parse(listen, DefaultPort.CLIENT.value),
        Options(speed=parse_speed(speed)),
    )

    def select_port(port: int | None, default_port: DefaultPort) -> int:
        if port is not None:
            return port
        return default_port.value if address.port else 0

    ports = ServerPorts(
        address.port,
        select_port(scheduler_port, DefaultPort.SCHEDULER),
        select_port(localizer_port, DefaultPort.LOCALIZER),
    )
    plan, log = make_plan(read_session(options, app), replay_options), _ExchangeLog(as_json)
    server = Server(plan, address.host, ports, log.record_exchange)

    async def serve(conf_directory: Path) -> None:
        async with server:
            token_path = Path(token_file or conf_directory / "am.tokens").absolute()
            with open_output_file(str(token_path), dataclasses.replace(options, show_secrets=True)) as file:
                file.write(server.credentials())
            site_xml = _format_site_xml(_build_settings(server))
            (conf_directory / "yarn-site.xml").write_text(site_xml, encoding="utf-8")
            _print_banner(plan, server, _build_am_environment(server, conf_directory, token_path), as_json)
            await log.wait_for_output_error()

    with tempfile.TemporaryDirectory(prefix="yarnsniff-serve-") as directory, suppress(KeyboardInterrupt):
        run_interruptible(serve(Path(directory)))
    log.print_summary()
    raise SystemExit(1 if log.problem_counts else 0)


def _build_settings(server: Server) -> dict[str, str]:
    return {
        name: str(Address(server.host, port))
        for name, port in zip(_ADDRESS_PROPERTIES, server.ports, strict=True)
    }


def _format_site_xml(settings: dict[str, str]) -> str:
    template = "  <property><name>{}</name><value>{}</value></property>\n"
    properties = "".join(template.format(name, escape(value)) for name, value in settings.items())
    return f"<configuration>\n{properties}</configuration>\n"


def _build_am_environment(server: Server, conf_directory: Path, token_path: Path) -> dict[str, str]:
    """Return the environment variables that a NodeManager sets for an AM that it launches."""
    node = next(iter(server.nodes.values()))
    return {
        "HADOOP_CONF_DIR": str(conf_directory),
        "HADOOP_TOKEN_FILE_LOCATION": str(token_path),
        "CONTAINER_ID": ids.format_container_id(
            {"app_attempt_id": ids.parse_attempt_id(server.attempt), "id": 0}
        ),
        "APP_SUBMIT_TIME_ENV": str(round(time.time() * 1000)),
        "USER": getpass.getuser(),
        "NM_HOST": node.host,
        "NM_PORT": str(node.port),
        "NM_HTTP_PORT": str(node.port),
    }


def _print_banner(plan: Plan, server: Server, environment: dict[str, str], as_json: bool) -> None:
    """Print the addresses and the environment with which a client connects."""
    session, settings = plan.session, _build_settings(server)
    nodes = {str(recorded): str(live) for recorded, live in server.nodes.items()}
    if as_json:
        attempts = {"recorded": session.attempt, "attempt": server.attempt}
        _print_record(
            {
                "event": "listening",
                **attempts,
                "settings": settings,
                "nodes": nodes,
                "environment": environment,
            }
        )
        return
    lines = [
        f"Serving {session.attempt or 'a session'} as {server.attempt}",
        "",
        "Settings, which are also in $HADOOP_CONF_DIR/yarn-site.xml",
        *(f"  {name}={value}" for name, value in settings.items()),
        "Nodes",
        *(f"  {live} simulates {recorded}" for recorded, live in nodes.items()),
        "Submit an unmanaged AM, or start the AM itself after",
        *(f"  export {name}={shlex.quote(value)}" for name, value in environment.items()),
        "",
    ]
    click.echo("\n".join(map(escape_unprintable, lines)))


def _print_record(record: dict[str, object]) -> None:
    write_stdout(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


class _ExchangeLog:
    """Prints each exchange, and counts calls and problems for the final summary."""

    def __init__(self, as_json: bool) -> None:
        self._as_json, self._call_count, self._unanswered_count = as_json, 0, 0
        self._output_errors: asyncio.Queue[OSError] = asyncio.Queue()
        self.problem_counts: Counter[str] = Counter()

    async def wait_for_output_error(self) -> None:
        """Raise the first error in writing to stdout, as when `head` closes the pipe. It never returns."""
        raise await self._output_errors.get()

    def record_exchange(self, exchange: Exchange) -> None:
        is_call = exchange.method is not None
        self._call_count += is_call
        if problem := exchange.problem:
            self._unanswered_count += is_call
            is_listed = problem in self.problem_counts or len(self.problem_counts) < _MAX_CAUSE_COUNT
            self.problem_counts[problem if is_listed else "other causes"] += 1
        try:
            if self._as_json:
                _print_record(
                    {"event": "call" if exchange.method else "refused", **dataclasses.asdict(exchange)}
                )
            else:
                click.echo(escape_unprintable(_format_exchange(exchange)))
        except OSError as error:
            self._output_errors.put_nowait(error)

    def print_summary(self) -> None:
        call_count, unanswered_count = self._call_count, self._unanswered_count
        refused_count = self.problem_counts.total() - unanswered_count
        if self._as_json:
            _print_record(
                {
                    "event": "closed",
                    "calls": call_count,
                    "unanswered": unanswered_count,
                    "refused": refused_count,
                }
            )
        summary = (
            f"{format_count(call_count, 'call')}, {unanswered_count:,} that the recording could not answer"
        )
        if refused_count:
            summary += f", {format_count(refused_count, 'connection')} refused"
        click.echo(summary, err=True)
        print_problem_counts("Not answered", self.problem_counts)


def _format_exchange(exchange: Exchange) -> str:
    result = f"{exchange.status} {get_simple_class_name(exchange.exception)}".strip()
    if exchange.problem:
        result = f"{'CANNOT ANSWER' if exchange.method else 'REFUSED'}: {exchange.problem}"
    lines = ", ".join(map(str, exchange.lines))
    notes = filter(None, (lines and f"line{'s' * (len(exchange.lines) > 1)} {lines}", exchange.note))
    subject = exchange.method or exchange.client
    columns = f"{format_time(exchange.time)}  {PORT_NAMES[exchange.role]:<9}  {subject:<25}  {result}"
    return columns + "".join(f"  ({note})" for note in notes)
