"""The command line. Each subcommand is `command` in the module of that name, imported only when it runs."""

import gc
import importlib
import sys
from contextlib import suppress
from typing import Any

import click

from yarnsniff.cli.streams import flush_stdout, replace_stderr, replace_stdout
from yarnsniff.errors import YarnsniffError
from yarnsniff.text import escape_unprintable

COMMANDS = {
    "read": "List and decode the calls in captures.",
    "live": "List and decode calls from an interface; record incidents.",
    "stats": "Count calls, errors, latency and bytes.",
    "sessions": "List the AM and localizer sessions in captures.",
    "diagnose": "Find failures and their causes.",
    "timeline": "Show where each application attempt spent its time.",
    "extract": "Write one session to an editable file without secrets.",
    "replay": "Re-send a session to a cluster and compare the responses.",
    "minimize": "Shrink a session to the calls that show its failure.",
    "serve": "Simulate the recorded ResourceManager and NodeManagers.",
    "export": "Write calls as Parquet, or as pcapng annotated for Wireshark.",
    "schema": "Show a method or message; import a vendor's jars.",
}
_VERDICT_COMMANDS = ("diagnose", "replay", "minimize")  # for which exit code 0 is a result
_POSIX_COMMANDS = ("live", "replay", "minimize", "serve")  # for signals, process groups and file locks
_EXIT_INTERRUPTED, _EXIT_SIGPIPE = 130, 141
_RETAINED_BLOCK_SIZE = 16 << 20


class CommandError(click.ClickException):
    exit_code = 2


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if sys.platform == "win32" and cmd_name in _POSIX_COMMANDS:
            raise CommandError(f"`{cmd_name}` does not run on Windows: use Linux, or WSL")
        gc.disable()  # imports create many objects and no garbage
        try:
            command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        finally:
            gc.freeze()
            gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Run the command. An OSError, also from `--help`, gives one line and exit code 2."""
        replace_stdout()
        replace_stderr()
        # glibc retains twice the largest block freed so far. Otherwise it unmaps each batch's memory.
        bytes(_RETAINED_BLOCK_SIZE)
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            with suppress(OSError):
                CommandError(escape_unprintable(f"{subject}{error.strerror or error}")).show()
            sys.exit(CommandError.exit_code)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                flush_stdout()
        except YarnsniffError as error:
            raise CommandError(escape_unprintable(str(error))) from error
        except BrokenPipeError:  # the reader has closed the pipe, as `head` does
            ctx.exit(_EXIT_SIGPIPE if ctx.invoked_subcommand in _VERDICT_COMMANDS else 0)
        except KeyboardInterrupt:
            ctx.exit(_EXIT_INTERRUPTED)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="yarnsniff")
def main() -> None:
    """Read, explain and replay Hadoop YARN RPC from packet captures.

    Exit codes: 0 success or SAME, 1 differences or findings, 2 error or INCONCLUSIVE.
    """
