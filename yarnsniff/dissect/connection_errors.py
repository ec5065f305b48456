"""Detects connections that fail before any call completes."""

import re
from typing import NamedTuple, Protocol

from yarnsniff.dissect.call_matching import CallMatcher
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.framing import Framer
from yarnsniff.dissect.records import NoticeKind
from yarnsniff.schema.secrets import mask_text
from yarnsniff.wire.codec import MAGIC

NON_RPC_REPLY = "the server's reply is not Hadoop RPC"

_HTTP_ERROR_TEXT = b"It looks like you are making an HTTP request to a Hadoop IPC port"
_VERSION_ERROR_PATTERN = re.compile(rb"Server IPC version \d+ cannot communicate with client version -?\d+")
_HTTP_STATUS = re.compile(rb"HTTP/1\.[01] \d{3}")
_HTTP_REQUEST = re.compile(rb"[A-Z]{3,7} \S+ HTTP/1")


class ConversationState(Protocol):
    """The attributes of a `Conversation` from which errors are detected."""

    framers: tuple[Framer, Framer]
    initiator: Framer | None
    connection: Connection | None
    call_matcher: CallMatcher | None


class ConnectionFailure(NamedTuple):
    """The cause of a failed connection, which becomes a `Notice`."""

    kind: NoticeKind
    detail: str


def classify_fatal_error(error: str) -> ConnectionFailure:
    """Return the failure for the `error` text of a FATAL response that failed no call."""
    detail = mask_text(error)
    is_mismatch = _VERSION_ERROR_PATTERN.search(detail.encode())
    return ConnectionFailure(
        NoticeKind.VERSION_MISMATCH if is_mismatch else NoticeKind.HANDSHAKE_FAILED, detail
    )


def detect_protocol_mismatch(conversation: ConversationState) -> ConnectionFailure | None:
    """Return the failure if the client and the server used different protocols or RPC versions."""
    client, server = conversation.framers
    if client.from_client is False or server is conversation.initiator:
        client, server = server, client
    if client.unframed_prefix.startswith(MAGIC) and (status := _HTTP_STATUS.match(server.unframed_prefix)):
        return ConnectionFailure(NoticeKind.RPC_ON_HTTP_PORT, f"a web server answered {status[0].decode()}")
    mismatch = _VERSION_ERROR_PATTERN.search(server.unframed_prefix)
    if _HTTP_REQUEST.match(client.unframed_prefix):
        # Hadoop recognises only GET, and parses any other HTTP method as a version number.
        is_hadoop_reply = (
            server.unframed_prefix.endswith(b"daemon.\r\n") and _HTTP_ERROR_TEXT in server.unframed_prefix
        )
        if is_hadoop_reply or (mismatch and not _HTTP_STATUS.match(server.unframed_prefix)):
            return ConnectionFailure(
                NoticeKind.HTTP_ON_RPC_PORT, "an HTTP request reached a Hadoop RPC server"
            )
    elif mismatch and client.unframed_prefix.startswith(MAGIC):
        return ConnectionFailure(NoticeKind.VERSION_MISMATCH, mismatch[0].decode())
    elif server.is_unsynchronized and server.unframed_prefix and _is_server_stream_complete(conversation):
        return ConnectionFailure(NoticeKind.NON_RPC_REPLY, NON_RPC_REPLY)
    return None


def _is_server_stream_complete(conversation: ConversationState) -> bool:
    """Return whether the capture has every byte that the server sent on an RPC connection."""
    connection, call_matcher = conversation.connection, conversation.call_matcher
    if connection is None or call_matcher is None or connection.is_mid_stream or call_matcher.has_loss:
        return False
    # Without the SYN, a loss at the start of the stream is detected only for open calls.
    return conversation.initiator is not None or bool(call_matcher.pending_requests)


def detect_abandoned_handshake(conversation: ConversationState) -> ConnectionFailure | None:
    """Return the failure if the client closed the connection during the SASL handshake."""
    connection = conversation.connection
    if connection is None or connection.close_time is None or connection.gap_count:
        return None
    handshake = connection.handshake
    has_preamble = any(framer.unframed_prefix.startswith(MAGIC) for framer in conversation.framers)
    if not has_preamble or handshake.is_complete or connection.protocol:
        return None
    if auth := handshake.selected_auth:
        if connection.is_closed_by_server or auth.method == "SIMPLE":  # SIMPLE gets no response
            return None
        detail = f"the client left during its {auth.method} login"
        return ConnectionFailure(NoticeKind.HANDSHAKE_ABANDONED, detail)
    if handshake.offered_auths:
        methods = ", ".join(auth.method for auth in handshake.offered_auths)
        return ConnectionFailure(
            NoticeKind.HANDSHAKE_ABANDONED, f"the client left after the server offered {methods}"
        )
    return None
