"""Selects the sanitizer of an Avro body, from the protocol hashes in its call's handshake."""

from collections.abc import Callable
from functools import partial

from yarnsniff.dissect import Call
from yarnsniff.schema.masking.overwrite_avro import overwrite_avro_secrets
from yarnsniff.wire.events import AVRO
from yarnsniff.wire.spans import SpanKind

_TYPE_ATTRIBUTES = {
    SpanKind.AVRO_REQUEST: "request_type",
    SpanKind.AVRO_RESPONSE: "response_type",
    SpanKind.AVRO_ERROR: "error_type",
}


def get_avro_body_sanitizer(call: Call | None, kind: SpanKind) -> Callable[[bytes], bytes] | None:
    """Return the sanitizer of the body of `kind` in `call`, or None if its Avro protocol is unknown."""
    if call is None or call.rpc_request is None or call.operation.era != AVRO:
        return None
    _, client_hash, server_hash = call.rpc_request.signature.era.split(":")
    result = call.rpc_response.avro_result if call.rpc_response else None
    if result and result.server_hash is not None:
        server_hash = result.server_hash
    md5 = bytes.fromhex(client_hash if kind is SpanKind.AVRO_REQUEST else server_hash)
    protocol = call.operation.context.codec_state.avro_protocols.get(md5)
    method = protocol.get_method(call.method or "") if protocol else None
    return partial(overwrite_avro_secrets, getattr(method, _TYPE_ATTRIBUTES[kind])) if method else None
