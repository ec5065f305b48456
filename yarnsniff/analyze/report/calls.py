"""Stores the report's calls and notices: a columnar index, and bodies in compressed blocks."""

import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from yarnsniff.analyze.pipeline import CallPredicate, Offloader
from yarnsniff.analyze.report.records import Record, RecordRenderer, encode_block
from yarnsniff.dissect import Call, CallOrNotice, Notice

MAX_CALL_COUNT = 250_000
MAX_STORED_BYTES = 14 << 20  # after compression
_MAX_BLOCK_BYTES = 8 << 20
_MAX_PENDING_BYTES = 32 << 20
_COMPRESSION_LEVEL = 3  # more than twice as fast as the default, and a third larger
_STRING_COLUMNS = ("client", "server", "method", "status", "application", "user", "summary")
_NUMBER_COLUMNS = ("time", "waited", "packet", "call_id", "failed", "block", "line")


def compress_to_base64(data: bytes) -> str:
    return b64encode(zlib.compress(data, _COMPRESSION_LEVEL)).decode()


def get_row_key(result: CallOrNotice) -> tuple[int, int | None]:
    """Return the packet number and the call id of `result`. A notice has no call id."""
    return result.packet_number, result.call_id if isinstance(result, Call) else None


def _describe_notice(notice: Notice) -> str:
    return notice.detail if notice.kind in notice.detail else f"{notice.kind}: {notice.detail}"


def _describe_call(call: Call) -> tuple[str | None, ...]:
    """Return the string columns of `call` that follow its addresses."""
    summary = call.summary or call.problem
    return call.method, call.status, call.application, call.user, summary


class CallStore:
    """Keeps calls up to MAX_CALL_COUNT and their bodies up to MAX_STORED_BYTES.

    `is_selected` accepts the calls that will be added.
    """

    def __init__(self, offload: Offloader, is_selected: CallPredicate | None = None) -> None:
        self._renderer = RecordRenderer()
        self._describe_call = offload(_describe_call, is_selected)
        self._render_call = offload(self._renderer.render_record, is_selected)
        self.blocks: list[str] = []
        self.omitted_call_count = 0
        self._columns: dict[str, list[Any]] = {name: [] for name in (*_STRING_COLUMNS, *_NUMBER_COLUMNS)}
        self._string_indexes: defaultdict[str | None, int] = defaultdict(count().__next__)
        self._pending_records: list[tuple[str, str, int, Record]] = []
        self._pending_bytes = self._stored_bytes = 0

    def __len__(self) -> int:
        return len(self._columns["time"])

    @property
    def omitted_body_count(self) -> int:
        return self._columns["block"].count(None)

    def add(self, result: CallOrNotice, is_failure: bool) -> None:
        """Store `result` if the limits allow it. They are one third higher if `is_failure`."""
        limit_factor, row = 4 / 3 if is_failure else 1, len(self)
        if row >= MAX_CALL_COUNT * limit_factor:
            self.omitted_call_count += 1
            self._describe_call.stop_workers()
            self._render_call.stop_workers()
            return
        self._add_row(result, is_failure)
        if self._stored_bytes < MAX_STORED_BYTES * limit_factor:
            self._store_body(row, result)
        else:
            self._render_call.stop_workers()

    def add_evidence(
        self, evidence: Iterable[CallOrNotice], is_failure: Callable[[CallOrNotice], bool]
    ) -> None:
        """Store `evidence` with its bodies regardless of the total limits, and flush the store."""
        self._flush()
        missing_results = {get_row_key(result): result for result in evidence}
        for row, key in enumerate(zip(self._columns["packet"], self._columns["call_id"], strict=True)):
            if (result := missing_results.pop(key, None)) and self._columns["block"][row] is None:
                self._store_body(row, result)
        for result in missing_results.values():
            self._add_row(result, is_failure(result))
            self._store_body(len(self) - 1, result)
        self._flush()

    def to_dict(self) -> dict[str, Any]:
        """Return the index as `calls.js` reads it. A string column holds indexes into `strings`."""
        return {"strings": list(self._string_indexes), **self._columns}

    def _add_row(self, result: CallOrNotice, is_failure: bool) -> None:
        strings: tuple[str | None, ...]
        if isinstance(result, Call):
            strings = self._describe_call(result)
            waited = None if result.missed and result.latency is None else round(result.waited, 6)
        else:
            record, waited = result.to_dict(), None
            strings = (
                None,
                record["status"] if is_failure else None,
                record["application"],
                record["user"],
                _describe_notice(result),
            )
        values = (
            *map(self._string_indexes.__getitem__, (result.client, result.server, *strings)),
            *(round(result.time, 3), waited, *get_row_key(result), int(is_failure), None, None),
        )
        for column, value in zip(self._columns.values(), values, strict=True):
            column.append(value)

    def _store_body(self, row: int, result: CallOrNotice) -> None:
        if isinstance(result, Call):
            method, record = result.method or "", self._render_call(result)
        else:
            method, record = "", self._renderer.render_record(result)
        if record is None:
            return
        self._pending_records.append((method, result.client, row, record))
        self._pending_bytes += record.size
        if self._pending_bytes > _MAX_PENDING_BYTES:
            self._flush()

    def _flush(self) -> None:
        """Compress the pending records into blocks, sorted by method and client for a better ratio."""
        lines: list[Record] = []
        size = 0
        self._pending_records.sort()
        for remaining_count, (_, _, row, record) in zip(
            range(len(self._pending_records), 0, -1), self._pending_records, strict=True
        ):
            self._columns["block"][row], self._columns["line"][row] = len(self.blocks), len(lines)
            lines.append(record)
            size += record.size
            if size > _MAX_BLOCK_BYTES or remaining_count == 1:
                self.blocks.append(compress_to_base64(encode_block(lines)))
                self._stored_bytes += len(self.blocks[-1])
                lines, size = [], 0
        self._pending_records, self._pending_bytes = [], 0
