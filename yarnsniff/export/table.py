"""Converts calls to Arrow record batches, in the schema that the Parquet export and Spark share."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

from yarnsniff.dissect import CallOrNotice, Notice
from yarnsniff.errors import YarnsniffError

try:
    import pyarrow as pa
except ImportError:
    raise YarnsniffError(
        "Parquet and Spark exports require pyarrow: pip install 'yarnsniff[parquet]'"
    ) from None

# Columns are only ever added. One that changes its meaning or type needs a new version.
FORMAT_VERSION = 1
ARROW_SCHEMA = pa.schema(
    {
        "time": pa.timestamp("us", "UTC"),
        "latency": pa.float64(),
        "client": pa.string(),
        "server": pa.string(),
        "call_id": pa.int64(),
        "retry_count": pa.int32(),
        "protocol": pa.string(),
        "method": pa.string(),
        "user": pa.string(),
        "application": pa.string(),
        "attempt": pa.string(),
        "status": pa.string(),
        "exception": pa.string(),
        "error": pa.string(),
        "problem": pa.string(),
        "request_size": pa.int64(),
        "response_size": pa.int64(),
        "request": pa.string(),
        "response": pa.string(),
    }
)
MAX_BATCH_ROWS = 50_000
MAX_BATCH_BYTES = 8 << 20

_get_attribute_columns = attrgetter(*ARROW_SCHEMA.names[1:-2])  # copied unchanged from a Call
_ERROR_INDEX = ARROW_SCHEMA.names.index("error")

Row = tuple[Any, ...]  # the values of ARROW_SCHEMA's columns


def make_row(result: CallOrNotice) -> Row | None:
    """Return the row of a call or a failed handshake, and None for any other notice."""
    if isinstance(result, Notice):
        return _make_notice_row(result) if result.is_record else None
    # Read the bodies first, because a parse error sets the call's `problem`.
    request, response = result.request_json, result.response_json
    return round(result.time * 1e6), *_get_attribute_columns(result), request, response


def iter_record_batches(rows: Iterable[Row]) -> Iterator[Any]:
    """Yield `rows` as record batches of a limited size."""
    pending_rows, byte_count = [], 0
    for row in rows:
        pending_rows.append(row)
        byte_count += len(row[-1] or b"") + len(row[-2] or b"") + len(row[_ERROR_INDEX] or "")
        if byte_count >= MAX_BATCH_BYTES or len(pending_rows) >= MAX_BATCH_ROWS:
            yield _build_record_batch(pending_rows)
            pending_rows, byte_count = [], 0
    if pending_rows:
        yield _build_record_batch(pending_rows)


def _make_notice_row(notice: Notice) -> Row:
    record = notice.to_dict() | {
        "time": round(notice.time * 1e6),
        "attempt": notice.connection and notice.connection.attempt,
        "request_size": 0,
        "response_size": 0,
    }
    return tuple(record[name] for name in ARROW_SCHEMA.names)


def _build_record_batch(rows: list[Row]) -> Any:
    return pa.record_batch(
        list(map(pa.array, zip(*rows, strict=True), ARROW_SCHEMA.types, strict=True)), schema=ARROW_SCHEMA
    )
