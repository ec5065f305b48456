"""Runs the shell commands that the user passes to --reset and --check."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL
from tempfile import TemporaryFile

from yarnsniff.errors import YarnsniffError

NONEXISTENT_APPLICATION_ID = "application_0000000000000_0000"
_OUTPUT_TAIL_SIZE = 1000  # bytes that are searched for the last line of a failed command


async def run_reset_command(command: str) -> None:
    """Run `command`. Raise YarnsniffError unless it exits with 0."""
    await _run_shell_command("--reset", command, {}, (0,))


async def run_check_command(command: str, application: str) -> bool:
    """Run `command` for `application`. As with grep, status 0 is True, 1 is False, and any other an error."""
    variables = {
        "YARNSNIFF_APPLICATION": application,
        "YARNSNIFF_ID": application.removeprefix("application_"),
    }
    return await _run_shell_command("--check", command, variables, (0, 1)) == 0


async def _run_shell_command(
    option: str, command: str, variables: Mapping[str, str], expected_statuses: tuple[int, ...]
) -> int:
    """Run `command` with the extra environment `variables`, and return its exit status.

    Raises YarnsniffError, naming `option`, for an unexpected status. Cancellation kills the process group.
    """
    # A file and a new session: a daemon that the command starts would keep a pipe open and receive Ctrl-C.
    with TemporaryFile() as output:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables},
            start_new_session=True,
        )
        try:
            status = await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            raise
        if status not in expected_statuses:
            output.seek(max(output.tell() - _OUTPUT_TAIL_SIZE, 0))
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise YarnsniffError(f"the {option} command exited with {status}: {last_line or 'no output'}")
    return status
