"""Copies the calls and notices of a worker process to the main process.

A connection keeps its identity and follows later changes, such as its close. An operation is not picklable,
so the main process builds it again from its signature.
"""

from dataclasses import fields, replace
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet, ref

from yarnsniff.dissect.call import Call, Operation
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.dissector import CallOrNotice, Dissector
from yarnsniff.dissect.records import Notice
from yarnsniff.wire.events import AVRO, Request, Response
from yarnsniff.wire.sasl.handshake import SaslHandshake

_CONNECTION_FIELDS = [field.name for field in fields(Connection) if field.name != "handshake"]
# The rest of a handshake holds keys and ciphers.
_get_connection_state = attrgetter("handshake.offered_auths", *_CONNECTION_FIELDS)
_get_request_values = attrgetter(*(field.name for field in fields(Request)))
_get_response_values = attrgetter(*(field.name for field in fields(Response)))


type PackedCall = tuple[Any, ...]
type _ConnectionState = tuple[Any, ...]


def pack_call(call: Call) -> PackedCall:
    """Return the values of `call` other than its connection and operation, which are fast to pickle."""
    return (
        call.rpc_request and _get_request_values(call.rpc_request),
        call.rpc_response and _get_response_values(call.rpc_response),
        call.time,
        call.end_time,
        call.packet_number,
        call.recorded_problem,
        call.masked_bodies,
    )


def unpack_call(connection: Connection, operation: Operation, values: PackedCall) -> Call:
    """Return the call for which `pack_call` returned `values`."""
    request_values, response_values, time, end_time, packet_number, problem, masked_bodies = values
    call = Call(connection, operation, request_values and Request(*request_values), time, packet_number)
    call.rpc_response = response_values and Response(*response_values)
    call.end_time, call.recorded_problem, call.masked_bodies = end_time, problem, masked_bodies
    return call


class PackedResults(NamedTuple):
    """The results of one shard in one step."""

    results: list[tuple[Any, ...]]  # each starts with the number of its connection
    changed_connections: dict[int, _ConnectionState]
    freed_connections: list[int]
    avro_protocols: list[bytes]  # the definitions that new operations need


class ResultPacker:
    """Converts the results of one shard to picklable values, for one `ResultUnpacker`."""

    def __init__(self) -> None:
        self._numbers: dict[Connection, int] = {}
        self._sent_states: dict[int, _ConnectionState] = {}
        self._next_number = count().__next__
        self._avro_operations = WeakSet[Operation]()

    def pack(self, results: list[CallOrNotice]) -> PackedResults:
        """Pack `results`. Call it in every step, because earlier connections may have changed."""
        packed_results: list[tuple[Any, ...]] = []
        avro_protocols: list[bytes] = []
        for result in results:
            number = result.connection and self._numbers.get(result.connection)
            if number is None and result.connection:
                number = self._numbers[result.connection] = self._next_number()
            if isinstance(result, Notice):
                packed_results.append((number, replace(result, connection=None)))
                continue
            operation = result.operation
            if operation.era == AVRO and operation not in self._avro_operations:
                self._avro_operations.add(operation)
                avro_protocols += _list_avro_protocols(operation)
            packed_results.append((number, operation.signature, pack_call(result)))
        changes = self._collect_changes()
        return PackedResults(packed_results, changes, self._remove_freed_connections(), avro_protocols)

    def _collect_changes(self) -> dict[int, _ConnectionState]:
        changes = {
            number: state
            for connection, number in self._numbers.items()
            if (state := _get_connection_state(connection)) != self._sent_states.get(number)
        }
        self._sent_states |= changes
        return changes

    def _remove_freed_connections(self) -> list[int]:
        """Release the connections that nothing else refers to, and return their numbers.

        The references are otherwise strong, so that a connection is not freed before its last change is sent.
        """
        references = {number: ref(connection) for connection, number in self._numbers.items()}
        self._numbers.clear()
        freed_numbers = []
        for number, reference in references.items():
            if connection := reference():
                self._numbers[connection] = number
            else:
                freed_numbers.append(number)
                del self._sent_states[number]
        return freed_numbers


class ResultUnpacker:
    """Rebuilds the results of one `ResultPacker`, with the operations and the context of `dissector`."""

    def __init__(self, dissector: Dissector) -> None:
        self._catalog, self._context = dissector.catalog, dissector.context
        self._connections: dict[int, Connection] = {}

    def unpack(self, packed: PackedResults) -> list[CallOrNotice]:
        for definition in packed.avro_protocols:
            self._context.codec_state.avro_protocols.register(definition)
        for number, state in packed.changed_connections.items():
            self._update_connection(number, state)
        results = [
            self._build_notice(number, *values)
            if len(values) == 1
            else unpack_call(self._connections[number], self._catalog[values[0]], values[1])
            for number, *values in packed.results
        ]
        for number in packed.freed_connections:
            del self._connections[number]
        return results

    def _update_connection(self, number: int, state: _ConnectionState) -> None:
        offered_auths, *values = state
        if (connection := self._connections.get(number)) is None:
            connection = self._connections[number] = Connection.__new__(Connection)
            connection.handshake = SaslHandshake()
        connection.handshake.offered_auths = offered_auths
        for name, value in zip(_CONNECTION_FIELDS, values, strict=True):
            setattr(connection, name, value)

    def _build_notice(self, number: int | None, notice: Notice) -> Notice:
        notice.connection = None if number is None else self._connections[number]
        return notice


def _list_avro_protocols(operation: Operation) -> list[bytes]:
    """Return the definitions of the known protocols whose hashes are in the signature of `operation`."""
    registry = operation.context.codec_state.avro_protocols
    protocols = (registry.get(bytes.fromhex(md5)) for md5 in operation.signature.era.split(":")[1:])
    return [protocol.definition for protocol in protocols if protocol]
