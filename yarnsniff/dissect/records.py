"""The results of the dissector other than calls: notices and captured messages."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import orjson

from yarnsniff.capture.segment import Flow
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.framing import PayloadSpan
from yarnsniff.wire.events import RpcEvent


class NoticeKind(StrEnum):
    REFUSED = "connection refused"
    HANDSHAKE_FAILED = "handshake failed"
    HANDSHAKE_ABANDONED = "handshake abandoned"
    VERSION_MISMATCH = "version mismatch"
    HTTP_ON_RPC_PORT = "HTTP on an RPC port"
    RPC_ON_HTTP_PORT = "RPC on an HTTP port"
    NON_RPC_REPLY = "non-RPC reply"
    OVERSIZE = "oversize message"
    ENCRYPTED = "encrypted"


@dataclass(slots=True)
class Notice:
    """A connection-level event that completes no call, such as a refused connection."""

    kind: NoticeKind
    time: float
    packet_number: int
    client: str
    server: str
    detail: str  # with secrets masked
    exception: str | None = None
    connection: Connection | None = None  # None if the connection carried no RPC
    is_record: bool = False  # a failed handshake that no call shows, so it has a record of its own
    from_client: bool | None = None  # direction of an oversize message
    flow: Flow | None = None  # from client to server

    def to_dict(self) -> dict[str, Any]:
        """Return the notice with the keys of a call record. `method` is None and `problem` is the kind."""
        connection = self.connection
        return {
            "time": self.time,
            "latency": None,
            "client": self.client,
            "server": self.server,
            "call_id": None,
            "retry_count": 0,
            "protocol": connection and connection.protocol,
            "method": None,
            "user": connection and connection.user,
            "application": connection and connection.application,
            "status": "FATAL",
            "exception": self.exception,
            "error": self.detail,
            "problem": self.kind.value,
            "request": None,
            "response": None,
        }

    def to_json(self) -> bytes:
        """Return `to_dict()` as a line of JSON."""
        return orjson.dumps(self.to_dict(), option=orjson.OPT_APPEND_NEWLINE)


@dataclass(slots=True)
class CapturedMessage:
    """One frame of any type, with its location in the capture."""

    connection: Connection
    from_client: bool
    time: float
    event: RpcEvent
    frame: bytes  # unmasked; only a prefix if the frame contains a gap
    payload_spans: list[PayloadSpan]
    call: Call | None  # also None for a response that precedes its request
    is_wrapped: bool  # it was inside a WrappedMessage, to which `payload_spans` refer
