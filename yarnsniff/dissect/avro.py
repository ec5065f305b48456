"""Decodes the bodies, errors, application ids and summaries of Avro calls."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import orjson
from google.protobuf.descriptor import Descriptor

from yarnsniff.dissect.call import Call, Operation
from yarnsniff.dissect.context import DissectionContext
from yarnsniff.dissect.summary import (
    ValueFormatter,
    format_counted_list,
    format_file_name,
    format_first_line,
    format_requested_containers,
)
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.schema.avro import AvroMethod
from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError
from yarnsniff.wire.events import AVRO, MethodSignature
from yarnsniff.wire.legacy.remote_exception import ExceptionCause, format_exception_chain
from yarnsniff.wire.legacy.v4 import GET_PROTOCOL_VERSION
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding import CallFields, decode_events
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA, normalize_request, normalize_response
from yarnsniff.yarn.events import Allocation, AmCommandReceived, ContainerStatusReported
from yarnsniff.yarn.protocols import Fields, Method

_UNKNOWN_PROTOCOL_PROBLEM = "the method is in no Avro protocol that is known or that the capture had shown"


type _JsonRenderer = Callable[[bytes, bool], bytes]  # takes a body and `show_secrets`


class _AvroBodyType(BodyType):
    """Presents an Avro body as a `BodyType` that has no protobuf fields."""

    is_protobuf = False

    def __init__(self, empty_message: Descriptor, name: str, render: _JsonRenderer) -> None:
        super().__init__(empty_message)
        self.name, self._render = name, render

    def to_json(self, body: bytes, show_secrets: bool = False) -> bytes:
        return self._render(body, show_secrets)


def configure_operation(
    operation: Operation,
    signature: MethodSignature,
    operations: Mapping[MethodSignature, Operation],
    empty_message: Descriptor,
) -> None:
    """Set the body types and hooks of an Avro `operation`.

    The request is encoded in the client's protocol and the response in the server's. `operations` resolves
    the signature again when a response names another server protocol. `empty_message` is a type with no
    fields.
    """
    operation.era = AVRO
    operation.find_application, operation.summarize = _find_application, _summarize_call
    if signature == GET_PROTOCOL_VERSION:
        operation.request_type = _AvroBodyType(
            empty_message, "getProtocolVersion request", _render_protocol_version
        )
        operation.response_type = _AvroBodyType(
            empty_message, "getProtocolVersion response", _render_protocol_version
        )
        return
    (interface, client_method), (_, server_method) = _iter_methods(operation.context, signature)
    operation.interface, operation.call_hook = interface, partial(_complete_call, operations)
    if client_method:
        operation.request_type = _AvroBodyType(
            empty_message, client_method.request_type.name, client_method.request_type.to_json
        )
    if server_method:
        operation.response_type = _AvroBodyType(
            empty_message, server_method.response_type.name, server_method.response_type.to_json
        )
    if not (client_method and server_method):
        operation.problem = _UNKNOWN_PROTOCOL_PROBLEM


def _iter_methods(
    context: DissectionContext, signature: MethodSignature
) -> Iterator[tuple[str | None, AvroMethod | None]]:
    """Yield the protocol name and the method of `signature`, for the client and then for the server."""
    for md5 in signature.era.split(":")[1:]:
        protocol = context.codec_state.avro_protocols.get(bytes.fromhex(md5))
        yield (protocol.name, protocol.get_method(signature.method or "")) if protocol else (None, None)


def _render_protocol_version(body: bytes, show_secrets: bool) -> bytes:
    """Return JSON for the Writables of getProtocolVersion, which each new proxy calls."""
    reader = ByteReader(body)
    try:
        if body.startswith(b"\0\4long"):
            reader.read_utf()
            return orjson.dumps({"value": reader.read_int(8)})
        _count, _class, name, _class = (
            reader.read_int(),
            reader.read_utf(),
            reader.read_utf(),
            reader.read_utf(),
        )
        return orjson.dumps({"protocol": name, "clientVersion": reader.read_int(8)})
    except IncompleteDataError:
        raise BodyError("not a valid getProtocolVersion") from None


def _complete_call(operations: Mapping[MethodSignature, Operation], call: Call) -> None:
    """Apply the server protocol that the response names, then decode its error or record the submitter."""
    if call.rpc_request is None or call.rpc_response is None or call.rpc_response.avro_result is None:
        return
    context, signature = call.operation.context, call.rpc_request.signature
    server_hash, failure = call.rpc_response.avro_result
    if server_hash is not None:
        signature = signature._replace(era=f"{signature.era.rpartition(':')[0]}:{server_hash}")
        call.operation = operations[signature]
    _, (_, method) = _iter_methods(context, signature)
    if method and failure is not None and not call.rpc_response.decode_error:
        _read_failure(call, method, failure)
    elif call.method == Method.SUBMIT_APPLICATION and call.status == "SUCCESS":
        context.record_owner(call.packet_number, call.application, call.connection.user)


def _read_failure(call: Call, method: AvroMethod, failure: bytes) -> None:
    """Set the response's exception and error from `failure`, whose type `method` declares."""
    assert call.rpc_response
    try:
        call.rpc_response.exception = method.error_type.decode_exception_class(failure)
        fields: Any = method.error_type.to_dict(failure, show_secrets=True)  # masked when the call is shown
    except BodyError as error:
        call.record_decode_error(error)
        return
    causes = []
    while isinstance(fields, dict):
        message, trace = (str(fields.get(name, "")) for name in ("message", "trace"))
        causes.append(ExceptionCause(None, message, trace))
        fields = fields.get("cause")
    call.rpc_response.error = format_exception_chain(causes)


def _decode_bodies(call: Call) -> dict[str, Any]:
    """Return the masked bodies under the keys "request" and "response", regardless of `show_secrets`."""
    bodies = {}
    for side, body_type, body in (
        ("request", call.request_type, call.masked_request_body),
        ("response", call.response_type, call.masked_response_body),
    ):
        if body_type and body is not None:
            try:
                bodies[side] = body_type.to_dict(body)
            except BodyError as error:
                call.record_decode_error(error)
    return bodies


def _iter_applications(fields: Any) -> Iterator[str]:
    """Yield the application ids in `fields`. Arrays are skipped, because they may name any application."""
    if isinstance(fields, dict):
        if fields.keys() == {"id", "clusterTimeStamp"} and isinstance(fields["id"], int):
            yield ids.format_application_id(fields)
        for value in fields.values():
            yield from _iter_applications(value)


def _find_application(call: Call) -> str | None:
    for fields in _decode_bodies(call).values():
        if application_ids := set(_iter_applications(fields)):
            return application_ids.pop() if len(application_ids) == 1 else None
    return None


def _summarize_allocate(bodies: dict[str, Fields]) -> str:
    """Return the requested, released, granted and completed containers, for each body that is in `bodies`."""
    # Normalization returns an empty dict for a body that is absent or has an unknown structure.
    request = normalize_request(AVRO, Method.ALLOCATE, bodies.get("request", {}))
    response = normalize_response(AVRO, Method.ALLOCATE, bodies.get("response", {}))
    texts = []
    # The bodies are decoded separately, because a response with `reboot` yields no Allocation.
    for event in (
        decode_events(CallFields(Method.ALLOCATE, request, {}, None), CURRENT_ERA) if request else ()
    ):
        if isinstance(event, Allocation):
            sizes = [(ask.container_count, ask.resource.memory) for ask in event.request.resource_requests]
            texts += [
                format_requested_containers(sizes),
                format_counted_list("released", event.request.released_ids),
            ]
    if response:
        events = list(decode_events(CallFields(Method.ALLOCATE, {}, response, "SUCCESS"), CURRENT_ERA))
        granted = [
            container.container_id
            for event in events
            if isinstance(event, Allocation) and event.response
            for container in event.response.allocated_containers
        ]
        completed = [event.container_id for event in events if isinstance(event, ContainerStatusReported)]
        texts += [format_counted_list("granted", granted), format_counted_list("completed", completed)]
        texts += ["reboot" for event in events if isinstance(event, AmCommandReceived)]
    return ", ".join(texts)


_CONTAINER_ID_FIELD: dict[str, ValueFormatter] = {"request.containerID": ids.format_container_id}
_SUMMARY_FIELDS: dict[str, dict[str, ValueFormatter]] = {
    Method.REGISTER_AM: {"request.applicationMaster.host": lambda host: f"on {format_first_line(host)}"},
    Method.FINISH_AM: {"request.applicationMaster.state": str},
    Method.SUBMIT_APPLICATION: {
        "request.context.applicationName": format_first_line,
        "request.context.queue": lambda queue: f"queue {format_first_line(queue)}",
    },
    "getApplicationMaster": {"response.state": str},
    "getClusterMetrics": {"response.numNodeManagers": "nodes {}".format},
    Method.REGISTER_NODE: {"request.node": format_first_line, "request.resource.memory": "{} MB".format},
    Method.NODE_HEARTBEAT: {
        "request.nodeStatus.nodeId.id": "node {}".format,
        "request.nodeStatus.containers": lambda lists: f"containers {sum(map(len, lists.values()))}",
        "response.containersToCleanup": lambda items: f"clean up {len(items)}" if items else "",
        "response.reboot": lambda reboot: "reboot" if reboot else "",
    },
    "startContainer": {"request.container.id": ids.format_container_id},
    "stopContainer": _CONTAINER_ID_FIELD,
    "cleanupContainer": _CONTAINER_ID_FIELD,
    "getContainerStatus": {**_CONTAINER_ID_FIELD, "response.state": str},
    "successfulLocalization": {"request.resource.resource.file": format_file_name},
    "failedLocalization": {
        "request.resource.resource.file": format_file_name,
        "request.path.message": format_first_line,
    },
}


def _summarize_call(call: Call) -> str:
    bodies, texts = _decode_bodies(call), []
    if call.method == Method.ALLOCATE:
        return _summarize_allocate(bodies)
    for path, formatter in _SUMMARY_FIELDS.get(call.method or "", {}).items():
        value: Any = bodies
        try:
            for name in path.split("."):
                value = value[name]
            texts.append(formatter(value))
        except LookupError, TypeError, AttributeError, ValueError:
            continue  # the field is null, or has another type in a protocol that was read from the wire
    return ", ".join(filter(None, texts))
