"""Reads the packets that a pyshark `FileCapture` or `LiveCapture` selects.

tshark runs here with the capture's parameters. pyshark's own iteration is not used: it discards the packet
bytes by default, and it cannot run inside a running event loop.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import orjson
from pyshark import FileCapture, LiveCapture
from pyshark.capture.capture import Capture
from pyshark.tshark.tshark import get_process_path

from yarnsniff.capture.chunks import TruncatedCaptureError, read_pipe_chunks
from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.files import CaptureFiles
from yarnsniff.capture.inputs import InputFile
from yarnsniff.capture.link_types import ETHERNET, LINUX_SLL, LINUX_SLL2, RAW
from yarnsniff.capture.segment import Batch, CaptureCounters
from yarnsniff.capture.source import (
    IDLE_BLOCK,
    LinkFrame,
    PacketBlock,
    PacketSource,
    group_frames_into_blocks,
)
from yarnsniff.errors import YarnsniffError

# By Wireshark's `frame.encap_type`. 0 and 108 are BSD loopback.
_LINK_TYPES = {1: ETHERNET, 7: RAW, 15: 0, 25: LINUX_SLL, 129: RAW, 130: RAW, 174: 108, 210: LINUX_SLL2}


def open_pyshark_captures(captures: Sequence[Any], display_filter: str | None) -> PacketSource:
    """Return a source for `captures`: one `LiveCapture`, or any `FileCapture`s among other inputs."""
    if any(isinstance(capture, LiveCapture) for capture in captures):
        if len(captures) > 1:
            raise YarnsniffError(f"a LiveCapture must be the only source, got {len(captures)} sources")
        if display_filter:
            raise YarnsniffError("pass display_filter to the LiveCapture, not to read()")
        return PysharkLiveSource(captures[0])
    problems = Counter[str]()
    inputs = [_resolve_capture(each, problems) if isinstance(each, Capture) else each for each in captures]
    source = CaptureFiles(inputs, display_filter=display_filter)
    source.counters.problems += problems
    return source


def _resolve_capture(capture: Capture, problems: Counter[str]) -> Path | InputFile:
    """Return the file of `capture` or, if it has tshark parameters, a temporary file of its packets."""
    if not isinstance(capture, FileCapture):
        raise YarnsniffError(f"expected a pyshark FileCapture or LiveCapture, got {type(capture).__name__}")
    input_path: Path = capture.input_filepath
    if not Capture.get_parameters(capture):
        return input_path
    directory = TemporaryDirectory(prefix="yarnsniff-")
    path = Path(directory.name, "selected.pcapng")
    command = [*_build_command(capture), "-r", str(input_path), "-F", "pcapng", "-w", str(path)]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if b"cut short" in result.stderr and path.exists():
        problems[TruncatedCaptureError().problem] += 1
    elif result.returncode:
        directory.cleanup()
        raise _create_tshark_error(result.stderr)
    return InputFile(str(input_path), path, path.stat().st_size, temporary_directory=directory)


def _build_command(capture: Capture) -> list[str]:
    """Return the tshark command with the filters, preferences and custom parameters of `capture`."""
    return [get_process_path(capture.tshark_path), "-n", *Capture.get_parameters(capture)]


def _create_tshark_error(stderr: bytes) -> YarnsniffError:
    text = stderr.decode(errors="replace")
    _, separator, message = text.partition("tshark: ")
    return YarnsniffError("tshark: " + (message if separator else text).strip().partition("\n")[0])


class PysharkLiveSource:
    """A packet source that captures with tshark from the first iteration until the iterator is closed."""

    def __init__(self, capture: LiveCapture) -> None:
        self.counters = CaptureCounters()
        # tshark can neither filter nor flush pcapng output while it captures, so it prints JSON lines.
        self._command = [*_build_command(capture), "-l", "-V", "-T", "ek", "-x", "-J", "frame"]
        self._command += ["-f", capture.bpf_filter] if capture.bpf_filter else []
        self._command += ["-I"] if capture.monitor_mode else []
        self._command += [option for interface in capture.interfaces for option in ("-i", interface)]

    def __iter__(self) -> Iterator[Batch]:
        return PacketDecoder(self.counters).iter_batches(self._iter_blocks())

    def _iter_blocks(self) -> Iterator[PacketBlock]:
        with TemporaryFile() as stderr_file:
            tshark = subprocess.Popen(self._command, bufsize=0, stdout=subprocess.PIPE, stderr=stderr_file)
            assert tshark.stdout
            try:
                yield from self._parse_output(tshark.stdout)
                exit_status = tshark.wait()
            finally:
                tshark.terminate()  # unlike SIGKILL, this also stops dumpcap and removes its temporary file
                tshark.stdout.close()
                tshark.wait()
            stderr_file.seek(0)
            stderr = stderr_file.read()
        if exit_status:
            raise _create_tshark_error(stderr)
        for drop_count in re.findall(rb"^(\d+) packets? dropped", stderr, re.MULTILINE):
            self.counters.problems["packets dropped by the kernel"] += int(drop_count)

    def _parse_output(self, stdout: IO[bytes]) -> Iterator[PacketBlock]:
        incomplete_line = b""
        for chunk in read_pipe_chunks(stdout, self.counters):
            *lines, incomplete_line = (incomplete_line + chunk).split(b"\n")
            records = map(orjson.loads, filter(None, lines))
            frames = (_parse_frame(record["layers"]) for record in records if "layers" in record)
            yield from group_frames_into_blocks(frames) if chunk else [IDLE_BLOCK]


def _parse_frame(layers: dict[str, Any]) -> LinkFrame:
    frame = layers["frame"]
    encapsulation = int(frame["frame_frame_encap_type"])
    if encapsulation not in _LINK_TYPES:
        raise YarnsniffError(
            f"Wireshark's encapsulation type {encapsulation} is not supported in a LiveCapture"
        )
    data = bytes.fromhex(layers["frame_raw"])
    time = frame["frame_frame_time_epoch"]  # seconds, or ISO 8601 in newer versions of Wireshark
    timestamp = datetime.fromisoformat(time).timestamp() if "T" in time else float(time)
    return timestamp, _LINK_TYPES[encapsulation], data, int(frame["frame_frame_len"])
