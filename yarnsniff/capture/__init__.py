"""Reads capture files, pipes and network interfaces as batches of TCP segments, independently of Hadoop."""

from collections.abc import Sequence
from typing import Protocol, cast, runtime_checkable

from yarnsniff.capture.files import CaptureFiles
from yarnsniff.capture.inputs import CaptureInput
from yarnsniff.capture.segment import Batch, CaptureCounters, Packet
from yarnsniff.capture.source import PacketSource

__all__ = [
    "Batch",
    "CaptureCounters",
    "CaptureFiles",
    "CaptureInput",
    "Packet",
    "PacketSource",
    "PysharkCapture",
    "open_captures",
]


@runtime_checkable
class PysharkCapture(Protocol):
    """Identifies a pyshark capture without importing pyshark, which is slow."""

    def get_parameters(self) -> list[str]: ...


def open_captures(
    captures: Sequence[CaptureInput | PysharkCapture], display_filter: str | None
) -> PacketSource:
    """Return one source for the packets of `captures` that match `display_filter`."""
    if any(isinstance(capture, PysharkCapture) for capture in captures):
        from yarnsniff.capture.pyshark_source import open_pyshark_captures

        return open_pyshark_captures(captures, display_filter)
    return CaptureFiles(
        cast(Sequence[CaptureInput], captures), display_filter=display_filter, split_batches=True
    )
