"""The flight recorder: keeps the recent Hadoop RPC packets on disk, and saves those around a trigger."""

import errno
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from yarnsniff.capture.segment import Batch
from yarnsniff.dissect import limits
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.records import CapturedMessage, Notice
from yarnsniff.live.disk_ring import (
    DiskRing,
    IncidentWriter,
    PrivateFile,
    QuotaExceededError,
    encode_pcapng,
)
from yarnsniff.live.packet_selector import RpcPacketSelector
from yarnsniff.lru_dict import LruDict

MAX_INCIDENT_SECONDS = (
    1800.0  # a trigger after this many seconds starts a new file instead of extending the last
)
_FILE_PREFIX = "incident-"
_WARNING_INTERVAL = 600.0
_RETRY_INTERVAL = 60.0  # otherwise repeated triggers would fill a nearly full disk with truncated files
_REPEAT_SECONDS = 86_400.0  # a cause that was saved within this interval is a repeat
_REPEAT_SKIPPED = "triggers not saved: they repeat a saved cause, and half of --saved-size is used"
_RING_TOO_SMALL = "saved captures that start late: --ring-size does not hold the span of --before"


@dataclass(frozen=True)
class RecorderSettings:
    before: float = 300.0
    after: float = 120.0
    ring_size: int = 1 << 30
    saved_size: int = 10 << 30  # saved captures are never deleted, so past this no more are made


class FlightRecorder:
    """Records RPC packets. Pass `on_message` to the Dissector, then each batch and its results to `feed`."""

    def __init__(
        self, directory: Path, settings: RecorderSettings, log: Callable[[str], None], problems: Counter[str]
    ) -> None:
        self._directory, self._settings, self._log = directory, settings, log
        self._selector = RpcPacketSelector()
        self._messages: list[CapturedMessage] = []
        self._writers: list[IncidentWriter] = []
        self._quota = 0
        self._quota_time = -math.inf
        self._cause_save_times = LruDict[Hashable, float]()
        self._now, self._next_packet_number = 0.0, 1
        self._failure: tuple[float, str | None] | None = None  # when and why a save last failed
        self._warning_times: dict[str, float] = {}
        self.on_message = self._messages.append
        self._problems = problems

    def __enter__(self) -> FlightRecorder:
        """Create the directory and the ring. This is separate, so that privileges can be dropped first."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        retention = self._settings.before + limits.RESPONSE_TIMEOUT
        self._ring = DiskRing(self._directory / "ring", self._settings.ring_size, retention)
        return self

    def feed(self, batch: Batch, results: Iterable[Call | Notice]) -> None:
        self._now = batch.current_time
        failed_packet_numbers = {
            result.packet_number for result in results if type(result) is Notice and not result.connection
        }
        packets = self._selector.select_rpc_packets(batch, self._messages, failed_packet_numbers)
        self._messages.clear()
        try:
            if packets:
                extent = self._ring.write(packets, batch.current_time, self._next_packet_number)
                for writer in self._writers:
                    if not writer.is_complete:
                        writer.pending_extents.append(extent)
        except OSError as error:
            self._report_problem(f"packets not recorded: {error.strerror}", len(packets))
        self._next_packet_number = batch.last_packet_number + 1
        self._copy_pending()

    def trigger(self, kind: str, reason: str, event_time: float, cause: Hashable = None) -> None:
        """Save the packets around `event_time`, which may be in the past. `kind` goes into the file's name.

        Repeats of one `cause` can use only half of `saved_size`, which leaves the rest for new causes.
        """
        is_repeat = self._now - self._cause_save_times.get(cause, -math.inf) < _REPEAT_SECONDS
        if cause is not None and is_repeat and self._is_half_full():
            return self._report_problem(_REPEAT_SKIPPED)
        end_time = self._now + self._settings.after
        last_writer = self._writers[-1] if self._writers else None
        if (
            last_writer
            and not last_writer.is_complete
            and self._now - last_writer.start_time < MAX_INCIDENT_SECONDS
        ):
            last_writer.end_time = end_time
            self._cause_save_times.put(cause, self._now)
            return
        if self._failure and abs(self._now - self._failure[0]) < _RETRY_INTERVAL:
            return self._report_problem(f"triggers not saved: {self._failure[1]}")
        try:
            self._start_incident(kind, reason, min(event_time, self._now) - self._settings.before, end_time)
            self._cause_save_times.put(cause, self._now)
        except OSError as error:
            self._failure = self._now, error.strerror
            self._report_problem(f"triggers not saved: {error.strerror}")
        self._copy_pending()

    def __exit__(self, *_: object) -> None:
        for writer in self._writers:
            writer.is_complete = True
        while self._writers:
            self._copy_pending()
        self._ring.close()

    def _is_half_full(self) -> bool:
        if abs(self._now - self._quota_time) >= _RETRY_INTERVAL:  # the user may have removed files
            self._measure_quota()
        return self._quota < self._settings.saved_size / 2

    def _measure_quota(self) -> None:
        saved_bytes = 0
        for path in self._directory.glob(f"{_FILE_PREFIX}*.pcapng"):
            with suppress(FileNotFoundError):
                saved_bytes += path.stat().st_size
        self._quota, self._quota_time = self._settings.saved_size - saved_bytes, self._now

    def _start_incident(self, kind: str, reason: str, start: float, end_time: float) -> None:
        self._measure_quota()
        past_sections = self._ring.get_sections_since(start)
        handshake_packets = self._selector.get_am_handshake_packets(
            start, past_sections[0].first_packet_number if past_sections else self._next_packet_number
        )
        header = encode_pcapng(handshake_packets, f"Saved by yarnsniff's flight recorder: {reason}")
        size = len(header) + sum(section.end - section.start for section in past_sections)
        if size > self._quota:
            raise QuotaExceededError
        if size > shutil.disk_usage(self._directory).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file = PrivateFile(self._find_unused_path(kind))
        try:
            file.append(header)
        except OSError:
            file.path.unlink()
            raise
        self._writers.append(IncidentWriter(file, past_sections, self._now, end_time))
        self._log(f"saving {file.path}: {reason}")
        if start < self._ring.dropped_until:
            self._report_problem(_RING_TOO_SMALL)

    def _find_unused_path(self, kind: str) -> Path:
        name = f"{_FILE_PREFIX}{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(self._now))}-{kind}"
        paths = (self._directory / f"{name}{f'-{serial}' * (serial > 1)}.pcapng" for serial in count(1))
        return next(path for path in paths if not path.exists())

    def _copy_pending(self) -> None:
        for writer in list(self._writers):
            writer.is_complete = writer.is_complete or self._now >= writer.end_time
            try:
                self._quota -= writer.copy_pending_extents(self._quota)
            except OSError as error:
                self._writers.remove(writer)
                self._failure = self._now, error.strerror
                self._problems[f"saved captures that end early: {error.strerror}"] += 1
                self._log(f"{writer.file.path} ends early: {error.strerror}")
                continue
            if writer.is_complete and not writer.pending_extents:
                self._writers.remove(writer)
                self._log(f"saved {writer.file.path}")

    def _report_problem(self, problem: str, amount: int = 1) -> None:
        self._problems[problem] += amount
        if (
            problem not in self._warning_times
            or self._now - self._warning_times[problem] >= _WARNING_INTERVAL
        ):
            self._warning_times[problem] = self._now
            self._log(f"{self._directory}: {problem}")
