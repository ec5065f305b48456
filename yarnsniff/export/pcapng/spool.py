"""Stores the export on disk until the input ends, because a connection's last call can select its first
packets.

The spool receives packet headers and sanitized message bytes, and never an original payload. A database row
holds the data of a whole batch, since a row for each packet would cost more than all other work.
"""

import marshal
import sqlite3
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from yarnsniff.capture.segment import MARSHAL_VERSION, Flow, reverse_flow
from yarnsniff.dissect import CapturedMessage, Connection
from yarnsniff.errors import YarnsniffError
from yarnsniff.export.pcapng.packets import PacketHeaders, decode_packet_headers

_CREATE_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA page_size = 16384;
    CREATE TABLE headers (batch INTEGER PRIMARY KEY, data);
    CREATE TABLE patches (batch INTEGER, data);
    CREATE INDEX patches_by_batch ON patches (batch);
    CREATE TABLE selected (open_time, flow, PRIMARY KEY (open_time, flow)) WITHOUT ROWID;
"""

ConnectionKey = tuple[float, Flow]  # the time of its first packet, and its flow from the client
# The packet number, the payload offset, the bytes, a comment, and the connection unless it is selected.
Patch = tuple[int, int, bytes, str | None, ConnectionKey | None]

_get_packet_number = itemgetter(0)
_get_time = itemgetter(1)


class SpooledBatch(NamedTuple):
    last_packet_number: int
    packets: list[PacketHeaders]
    patches: dict[int, list[Patch]]  # of the selected connections, by packet number, oldest first
    opened_flows: dict[float, list[Flow]]  # of the selected connections that open in this batch, by time


@contextmanager
def _translate_database_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise YarnsniffError(
            f"cannot write the temporary file: {error} (TMPDIR sets its directory)"
        ) from error


class PacketSpool:
    """A temporary SQLite database of packet headers, payload patches and selected connections."""

    @_translate_database_errors()
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file that has no name
        self._database.executescript(_CREATE_TABLES)
        self._batch_ends = array("q")  # the last packet number of each batch
        self._pending_patches: list[Patch] = []
        self._pending_selections: set[ConnectionKey] = set()
        self._load_headers = lru_cache(maxsize=2)(self._query_headers)
        self._is_selected = lru_cache(maxsize=4096)(self._query_selection)

    def close(self) -> None:
        self._database.close()

    @_translate_database_errors()
    def add_headers(self, data: bytes, last_packet_number: int) -> None:
        """Store the next batch. `data` is a result of `encode_packet_headers`."""
        self._database.execute("INSERT INTO headers VALUES (?, ?)", [len(self._batch_ends), data])
        self._batch_ends.append(last_packet_number)

    def select_connection(self, connection: Connection) -> None:
        self._pending_selections.add((connection.open_time, connection.flow))

    @_translate_database_errors()
    def select_refused_connection(self, number: int, comment: str) -> None:
        """Select the RST packet `number`, with `comment`, and the SYN that precedes it."""
        packets = self._iter_packets_backwards(number)
        reset = next(packets, None)
        if reset and reset[0] == number:
            client_flow = reverse_flow(reset[5])
            if syn := next((packet for packet in packets if packet[5] == client_flow), None):
                self._pending_selections.add((_get_time(syn), client_flow))
                self._pending_patches.append((number, 0, b"", comment, None))

    def add_patch(self, message: CapturedMessage, start: int, data: bytes, comment: str | None) -> None:
        """Store `data` as the bytes of `message.frame` from offset `start` on, replacing earlier patches.

        The patch is exported only if its connection is selected. `comment` goes on its last packet.
        """
        key = message.connection.open_time, message.connection.flow
        connection = None if key in self._pending_selections else key
        offset, size = -start, len(data)  # `offset` is that of the span in `data`
        for number, span_start, span_end, _, _ in message.payload_spans:
            next_offset = offset + span_end - span_start
            skipped_size = -offset if offset < 0 else 0
            if next_offset > 0 and (part := data[offset + skipped_size : next_offset]):
                part_comment = comment if next_offset >= size else None
                self._pending_patches.append(
                    (number, span_start + skipped_size, part, part_comment, connection)
                )
            offset = next_offset

    @_translate_database_errors()
    def flush(self) -> None:
        """Write the patches and selections that were added since the last call."""
        self._database.executemany("INSERT OR IGNORE INTO selected VALUES (?, ?)", self._pending_selections)
        patches, start = sorted(self._pending_patches, key=_get_packet_number), 0
        self._pending_patches, self._pending_selections = [], set()
        while start < len(patches):
            batch = bisect_left(self._batch_ends, patches[start][0])
            end = bisect_right(patches, self._batch_ends[batch], key=_get_packet_number)
            data = marshal.dumps(patches[start:end], MARSHAL_VERSION)
            self._database.execute("INSERT INTO patches VALUES (?, ?)", [batch, data])
            start = end

    def iter_batches(self) -> Iterator[SpooledBatch]:
        """Yield every batch, in capture order. Call it after the last `flush`."""
        with _translate_database_errors():
            for batch, last_packet_number in enumerate(self._batch_ends):
                packets = self._query_headers(batch)
                opened_flows = self._query_opened_flows(packets)
                yield SpooledBatch(last_packet_number, packets, self._query_patches(batch), opened_flows)

    def _iter_packets_backwards(self, number: int) -> Iterator[PacketHeaders]:
        """Yield the packets from `number` down."""
        for batch in range(bisect_left(self._batch_ends, number), -1, -1):
            packets = self._load_headers(batch)
            end = bisect_right(packets, number, key=_get_packet_number)
            yield from map(packets.__getitem__, reversed(range(end)))

    def _query_headers(self, batch: int) -> list[PacketHeaders]:
        (data,) = self._database.execute("SELECT data FROM headers WHERE batch = ?", [batch]).fetchone()
        return decode_packet_headers(data)

    def _query_patches(self, batch: int) -> dict[int, list[Patch]]:
        patches: dict[int, list[Patch]] = {}
        for (data,) in self._database.execute(
            "SELECT data FROM patches WHERE batch = ? ORDER BY rowid", [batch]
        ):
            for patch in marshal.loads(data):
                if patch[4] is None or self._is_selected(patch[4]):
                    patches.setdefault(patch[0], []).append(patch)
        return patches

    def _query_selection(self, connection: ConnectionKey) -> bool:
        query = "SELECT 1 FROM selected WHERE open_time = ? AND flow = ?"
        return self._database.execute(query, connection).fetchone() is not None

    def _query_opened_flows(self, packets: list[PacketHeaders]) -> dict[float, list[Flow]]:
        flows: dict[float, list[Flow]] = {}
        if times := set(map(_get_time, packets)):
            query = "SELECT * FROM selected WHERE open_time BETWEEN ? AND ?"
            for open_time, flow in self._database.execute(query, [min(times), max(times)]):
                if open_time in times:
                    flows.setdefault(open_time, []).extend((flow, reverse_flow(flow)))
        return flows
