"""The record of one RPC connection."""

from dataclasses import dataclass

from yarnsniff.capture.segment import Flow
from yarnsniff.wire.sasl.handshake import SaslHandshake


@dataclass(slots=True, weakref_slot=True, eq=False)
class Connection:
    """A TCP connection that carries Hadoop RPC. Optional fields are set when a message supplies them."""

    flow: Flow  # from client to server
    client: str
    server: str
    dialect: str
    open_time: float  # the time of its first captured segment
    is_mid_stream: bool
    handshake: SaslHandshake
    protocol: str | None = None
    user: str | None = None
    real_user: str | None = None
    # From the connection's token or, mid-stream, from the containers that are allocated to it.
    application: str | None = None
    attempt: str | None = None
    ping_count: int = 0
    gap_count: int = 0  # gaps that may contain entire messages
    close_time: float | None = None  # the time of the first FIN or RST
    is_closed_by_server: bool = False
