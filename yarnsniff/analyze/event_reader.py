"""Reads the events of a stream of calls, without the container statuses that node heartbeats repeat."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from yarnsniff.dissect import Call, Connection
from yarnsniff.dissect.event_decoder import EventDecoder
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.position import Position

type EventSource = Callable[[Call], list[Event]]  # the `read_events` of an EventReader, possibly offloaded


def get_position(call: Call) -> Position:
    """Return the packet number and the timestamp of `call`."""
    return Position(call.packet_number, call.time)


class EventReader(EventDecoder):
    """Decodes only the container statuses that differ from the node's previous heartbeat on the connection.

    The result therefore does not depend on the calls of other connections, which other processes may read.
    """

    def __init__(self) -> None:
        super().__init__(self._select_changed_statuses)
        self._status_hashes = WeakKeyDictionary[Connection, LruDict[str, set[int]]]()  # by node id

    def _select_changed_statuses(
        self, connection: Connection, node_id: str, bodies: list[bytes]
    ) -> list[bytes]:
        nodes = self._status_hashes.get(connection) or self._status_hashes.setdefault(connection, LruDict())
        previous_hashes, hashes = nodes.get(node_id, ()), set(map(hash, bodies))
        if hashes == previous_hashes:
            return []
        nodes.put(node_id, hashes)
        return [body for body in bodies if hash(body) not in previous_hashes]
