"""Forked processes, and the one-way channels between them."""

import os
import pickle
import signal
import sys
from array import array
from collections.abc import Buffer, Callable, Sequence
from contextlib import suppress
from itertools import accumulate, batched, pairwise
from queue import Queue
from threading import Thread
from typing import Any, NoReturn, Self

from yarnsniff.errors import YarnsniffError

_PIPE_SIZE = 1 << 20  # Linux's limit for an unprivileged process
_MAX_WRITE_PART_COUNT = 1024  # IOV_MAX
_MIN_OUT_OF_BAND_SIZE = 1024
_SIZE_TYPE, _SIZE_LENGTH = "Q", 8


def wrap_large_bytes(data: bytes) -> Buffer:
    """Return `data` in a form that a `Channel` sends without a copy, if it is large enough to gain."""
    return data if len(data) < _MIN_OUT_OF_BAND_SIZE else pickle.PickleBuffer(data)


class Channel:
    """A pipe that carries objects from one process to another. Each process keeps one end.

    A message is sent as the number of its parts, their sizes, its pickle and its out-of-band buffers.
    """

    def __init__(self) -> None:
        read_descriptor, write_descriptor = os.pipe()
        _enlarge_pipe(write_descriptor)
        self.read_end, self.write_end = os.fdopen(read_descriptor, "rb"), os.fdopen(write_descriptor, "wb")
        self._outbox: Queue[list[memoryview]] | None = None

    def send(self, message: object) -> None:
        """Send any picklable `message`. Each PickleBuffer in it is received as a memoryview."""
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        parts = [memoryview(data), *map(pickle.PickleBuffer.raw, buffers)]
        parts.insert(0, memoryview(array(_SIZE_TYPE, [len(parts), *map(len, parts)]).tobytes()))
        if self._outbox:
            self._outbox.put(parts)
        else:
            self._write_parts(parts)

    def receive(self) -> Any:
        """Return the next message, or raise it if it is an exception. Raise EOFError if the sender exits."""
        (part_count,) = self._read_sizes(1)
        offsets = list(accumulate(self._read_sizes(part_count), initial=0))
        content = memoryview(self._read_exactly(offsets[-1]))
        data, *buffers = [content[start:end] for start, end in pairwise(offsets)]
        message = pickle.loads(data, buffers=buffers)
        if isinstance(message, Exception):
            raise message
        return message

    def start_outbox(self, max_message_count: int) -> None:
        """Make `send` return before the receiver reads, unless `max_message_count` messages are queued."""
        self._outbox = Queue(max_message_count)
        Thread(target=self._drain_outbox, args=(self._outbox,), daemon=True).start()

    def flush(self) -> None:
        """Wait until the outbox has been written."""
        if self._outbox:
            self._outbox.join()

    def _read_sizes(self, count: int) -> Sequence[int]:
        return array(_SIZE_TYPE, self._read_exactly(count * _SIZE_LENGTH))

    def _read_exactly(self, size: int) -> bytes:
        data = self.read_end.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _drain_outbox(self, outbox: Queue[list[memoryview]]) -> None:
        try:
            while True:
                self._write_parts(outbox.get())
                outbox.task_done()
        except BrokenPipeError:
            os._exit(0)

    def _write_parts(self, parts: list[memoryview]) -> None:
        for group in batched(parts, _MAX_WRITE_PART_COUNT, strict=False):
            written_size = os.writev(self.write_end.fileno(), group)
            if written_size < sum(map(len, group)):  # a signal, such as SIGTSTP, has interrupted it
                self.write_end.write(b"".join(group)[written_size:])
                self.write_end.flush()


class ProcessGroup:
    """Creates channels and child processes. Leaving the `with` block closes and kills them."""

    def __init__(self) -> None:
        self._channels: list[Channel] = []
        self._pids: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)  # faster than waiting for it to free its memory
        self.keep_channel_ends([], [])
        for pid in self._pids:
            os.waitpid(pid, 0)

    def create_channel(self) -> Channel:
        self._channels.append(Channel())
        return self._channels[-1]

    def start_process(
        self, run: Callable[[], None], inputs: Sequence[Channel], outputs: Sequence[Channel]
    ) -> None:
        """Call `run` in a new process. Its YarnsniffError or OSError is sent to `outputs[0]`."""
        if pid := os.fork():
            self._pids.append(pid)
        else:
            self._run_child(run, inputs, outputs)

    def keep_channel_ends(self, inputs: Sequence[Channel], outputs: Sequence[Channel]) -> None:
        """Close all other ends in this process, so that each process can detect the exit of its peers."""
        for channel in self._channels:
            if channel not in inputs:
                channel.read_end.close()
            if channel not in outputs:
                with suppress(BrokenPipeError):
                    channel.write_end.close()

    def _run_child(
        self, run: Callable[[], None], inputs: Sequence[Channel], outputs: Sequence[Channel]
    ) -> NoReturn:
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.keep_channel_ends(inputs, outputs)
            try:
                run()
            except EOFError, BrokenPipeError:
                pass  # another process has exited, and the parent reports the cause
            except (YarnsniffError, OSError) as error:
                outputs[0].send(error)
            outputs[0].flush()
        except BrokenPipeError:
            pass
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)


def _enlarge_pipe(descriptor: int) -> None:
    if sys.platform == "linux":
        import fcntl

        with suppress(PermissionError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
