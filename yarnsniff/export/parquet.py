"""Writes calls to a Parquet file, one row group at a time."""

import heapq
import marshal
from collections.abc import Iterable, Iterator
from compression import zstd
from itertools import batched
from operator import itemgetter
from typing import IO

from yarnsniff.dissect import CallOrNotice
from yarnsniff.export.table import ARROW_SCHEMA, FORMAT_VERSION, Row, iter_record_batches, make_row

_BODY_COLUMNS = ("request", "response")
_CHUNK_ROW_COUNT = 64


def encode_rows(results: Iterable[CallOrNotice]) -> list[bytes]:
    """Return the rows of `results` with their packet numbers, in compressed chunks, for `merge_rows`.

    Uncompressed, the rows that are in transit between processes would take more memory than all else.
    """
    rows = ((result.packet_number, row) for result in results if (row := make_row(result)))
    compressor = zstd.ZstdCompressor(level=-5)
    return [
        compressor.compress(marshal.dumps(chunk), compressor.FLUSH_FRAME)
        for chunk in batched(rows, _CHUNK_ROW_COUNT, strict=False)
    ]


def merge_rows(shard_chunks: Iterable[list[bytes]]) -> Iterator[Row]:
    """Return the rows that `encode_rows` gave in each shard, in packet order."""
    shard_rows = [
        (row for chunk in chunks for row in marshal.loads(zstd.decompress(chunk))) for chunks in shard_chunks
    ]
    return map(itemgetter(1), heapq.merge(*shard_rows, key=itemgetter(0)))


def write_parquet(rows: Iterable[Row], file: IO[bytes]) -> int:
    """Write `rows` to `file`, and return the row count."""
    from pyarrow.parquet import ParquetWriter  # after `table`, which reports a missing pyarrow

    schema = ARROW_SCHEMA.with_metadata({"yarnsniff.format": str(FORMAT_VERSION)})
    indexed_columns = [name for name in ARROW_SCHEMA.names if name not in _BODY_COLUMNS]
    row_count = 0
    with ParquetWriter(
        file, schema, compression="zstd", use_dictionary=indexed_columns, write_statistics=indexed_columns
    ) as writer:
        for batch in iter_record_batches(rows):
            writer.write_batch(batch)
            row_count += batch.num_rows
    return row_count
