"""The processes of `--jobs` end together, whichever of them fails."""

import os
import select
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import CAPTURES, COMMAND
from yarnsniff.dissect.processes import ProcessGroup, wrap_large_bytes


@pytest.fixture
def piped_read():
    """A `read` with two workers, which has listed a call and waits for more input."""
    with subprocess.Popen(
        [*COMMAND, "read", "--jobs", "2", "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdin.write((CAPTURES / "3.4.2-shell.pcap").read_bytes())
        process.stdin.flush()
        assert b"SUCCESS" in process.stdout.readline()
        yield process


def list_children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize("child_index", [0, 2], ids=["packet reader", "worker"])
def test_read_dead_child_is_one_error_line(piped_read, child_index):
    os.kill(list_children(piped_read.pid)[child_index], signal.SIGKILL)
    assert piped_read.stderr.read().decode().splitlines() == [
        "Error: a worker process died; use --jobs 1 to read in a single process"
    ]
    assert piped_read.wait() == 2


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_read_signal_ends_all_children(piped_read, signal_number, exit_code):
    assert len(list_children(piped_read.pid)) == 3
    piped_read.send_signal(signal_number)
    assert piped_read.stderr.read() == b""  # it ends once every child has closed it
    assert piped_read.wait() == exit_code


def test_channel_write_that_a_signal_interrupts_is_completed():
    items = [bytes([number % 256]) * number for number in range(3000)]  # more than one write's buffers
    with ProcessGroup() as group:
        channel = group.create_channel()
        group.start_process(lambda: channel.send(list(map(wrap_large_bytes, items))), [], [channel])
        group.keep_channel_ends([channel], [])
        (pid,) = group._pids
        select.select([channel.read_end], [], [])  # the write has started, and exceeds the pipe's size
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        os.kill(pid, signal.SIGCONT)
        assert list(map(bytes, channel.receive())) == items
