"""Attributes the bytes of each method's messages to their fields.

Sub-messages repeat, so equal ones are counted first and each distinct one is parsed once.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor

from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.schema.encoding import END_GROUP, read_field
from yarnsniff.wire.events import Request, Response

HEADER, UNDECODED, ERROR_TEXT = "(RPC header)", "(not decoded)", "(error responses)"
_MAX_DEPTH = 8
_OFFSET_BITS = 32  # for the offset within a message
_MAX_PENDING_BYTES = 16 << 20
_MAX_FIELD_COUNT = 256  # per message type; bounds the nodes of unknown field numbers


class FieldSize(NamedTuple):
    path: tuple[str, ...]
    byte_count: int  # including tags, length prefixes and nested fields
    occurrence_count: int


class _FieldNode:
    """The totals of one field path.

    `first_offset` orders fields of equal size by their first occurrence, whichever process saw that. An
    offset is relative to the capture: the call's packet number is in its high bits.
    """

    def __init__(self, name: str, descriptor: Descriptor | None, depth: int) -> None:
        self.name, self.descriptor, self.depth = name, descriptor, depth
        self.byte_count = self.occurrence_count = 0
        self.first_offset: float = math.inf
        self.children: dict[int | str, _FieldNode] = {}
        self.pending_bodies: dict[bytes, list[int]] = {}  # the count and first offset of each unparsed value

    def add_occurrences(self, size: int, offset: int, count: int = 1) -> None:
        self.byte_count += size * count
        self.occurrence_count += count
        if offset < self.first_offset:
            self.first_offset = offset

    def get_child(self, key: int | str) -> _FieldNode:
        """Return the node of the field number or pseudo-field `key`, and create it if necessary."""
        if key not in self.children:
            field = self.descriptor and type(key) is int and self.descriptor.fields_by_number.get(key)
            if not field and len(self.children) >= _MAX_FIELD_COUNT and key != UNDECODED:
                return self.get_child(UNDECODED)
            message_type = field.message_type if field and self.depth < _MAX_DEPTH else None
            self.children[key] = _FieldNode(field.name if field else str(key), message_type, self.depth + 1)
        return self.children[key]

    def add_pending_body(self, body: bytes, offset: int, count: int) -> None:
        if entry := self.pending_bodies.get(body):
            entry[0] += count
        else:
            self.pending_bodies[body] = [count, offset]

    def parse_pending_bodies(self) -> None:
        """Add the fields of `pending_bodies` to the child nodes, recursively."""
        children = self.children
        for body, (count, offset) in self.pending_bodies.items():
            try:
                fields = _list_fields(body)
            except BodyError:
                self.get_child(UNDECODED).add_occurrences(len(body), offset, count)
                continue
            start = 0
            for number, _, value, end in fields:
                child = children.get(number) or self.get_child(number)
                child.add_occurrences(end - start, offset + start, count)
                if child.descriptor and type(value) is bytes:
                    child.add_pending_body(value, offset + start, count)
                start = end
        self.pending_bodies.clear()
        for child in children.values():
            child.parse_pending_bodies()

    def remove_descriptors(self) -> None:
        self.descriptor = None
        for child in self.children.values():
            child.remove_descriptors()

    def merge(self, other: _FieldNode) -> None:
        self.byte_count += other.byte_count
        self.occurrence_count += other.occurrence_count
        self.first_offset = min(self.first_offset, other.first_offset)
        _merge_nodes(self.children, other.children)

    def get_sort_key(self) -> tuple[int, float]:
        return -self.byte_count, self.first_offset

    def iter_sizes(self, path: tuple[str, ...]) -> Iterator[FieldSize]:
        """Yield the size of this node and then of its descendants, depth first and largest first."""
        yield FieldSize(path, self.byte_count, self.occurrence_count)
        for child in sorted(self.children.values(), key=_FieldNode.get_sort_key):
            yield from child.iter_sizes((*path, child.name))


def _merge_nodes[Key](nodes: dict[Key, _FieldNode], other_nodes: dict[Key, _FieldNode]) -> None:
    for key, other in other_nodes.items():
        if nodes.setdefault(key, other) is not other:
            nodes[key].merge(other)


def _list_fields(body: bytes) -> list[tuple[int, int, int | bytes, int]]:
    """Return the number, wire type, value and end offset of each field. Raise BodyError if one is invalid."""
    fields, offset = [], 0
    while offset < len(body):
        fields.append(field := read_field(body, offset, 0))
        _, wire_type, _, offset = field
        if wire_type == END_GROUP:
            raise BodyError("an end-group tag has no start-group tag")
    return fields


class SizeBreakdown(NamedTuple):
    """The field sizes of one method's requests or responses."""

    protocol: str | None
    method: str | None
    direction: str
    total: FieldSize
    fields: list[FieldSize]  # depth first, largest first


class FieldSizeProfiler:
    """Accumulates field sizes by protocol, method and direction."""

    def __init__(self) -> None:
        self._roots: dict[tuple[str | None, str | None, str], _FieldNode] = {}
        self._pending_bytes = 0

    def feed(self, results: Iterable[CallOrNotice]) -> None:
        for call in results:
            if type(call) is Call:
                self._add_message(call, "request", call.request_type, call.rpc_request)
                self._add_message(call, "response", call.response_type, call.rpc_response)
        if self._pending_bytes > _MAX_PENDING_BYTES:
            self._parse_pending_bodies()

    def finish(self) -> None:
        """Make the totals picklable. No more results can be fed."""
        self._parse_pending_bodies()
        for root in self._roots.values():
            root.remove_descriptors()

    def merge(self, other: FieldSizeProfiler) -> None:
        """Add the totals of the finished profiler `other`."""
        _merge_nodes(self._roots, other._roots)

    def compute_breakdowns(self) -> list[SizeBreakdown]:
        """Return one breakdown for each method and direction, by descending byte count."""
        self._parse_pending_bodies()
        breakdowns = []
        for key, root in sorted(self._roots.items(), key=lambda item: item[1].get_sort_key()):
            total, *fields = root.iter_sizes(())
            breakdowns.append(SizeBreakdown(*key, total, fields))
        return breakdowns

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """Yield the records of `stats --fields --json`. `field` is None for the entire message."""
        for protocol, method, direction, total, fields in self.compute_breakdowns():
            for path, size, occurrence_count in (total, *fields):
                yield {
                    "protocol": protocol,
                    "method": method,
                    "side": direction,
                    "field": ".".join(path) or None,
                    "bytes": size,
                    "count": occurrence_count,
                    "share": round(size / total.byte_count, 6),
                }

    def _add_message(
        self, call: Call, direction: str, body_type: BodyType | None, message: Request | Response | None
    ) -> None:
        if message is None:
            return
        key = (call.protocol, call.method, direction)
        root = self._roots.get(key) or self._roots.setdefault(
            key, _FieldNode("", body_type.descriptor if body_type else None, 0)
        )
        offset = call.packet_number << _OFFSET_BITS | isinstance(message, Response)
        root.add_occurrences(message.size, offset)
        # Avro's bodies are converted, so their sizes are not those on the wire.
        if body_type is None or message.body is None or call.operation.era == "avro":
            is_error = isinstance(message, Response) and message.status != "SUCCESS"
            root.get_child(ERROR_TEXT if is_error else UNDECODED).add_occurrences(message.size, offset)
            return
        root.get_child(HEADER).add_occurrences(message.size - len(message.body), offset)
        root.add_pending_body(message.body, offset + 1, 1)
        self._pending_bytes += len(message.body)

    def _parse_pending_bodies(self) -> None:
        for root in self._roots.values():
            root.parse_pending_bodies()
        self._pending_bytes = 0
