"""Selects the schema of a legacy call, where one RPC version was used with several eras."""

import math
from collections.abc import Mapping

from yarnsniff.dissect import attribution
from yarnsniff.dissect.call import Call, Operation
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.wire.dialects import ERAS_BY_DIALECT
from yarnsniff.wire.events import MethodSignature

_MAX_HOST_COUNT = 100_000


def select_era(operations: Mapping[MethodSignature, Operation], call: Call) -> None:
    """Set `call.operation` to that of the era whose schema decodes most of its bytes, then run its call hook.

    A tie is resolved by the last call on one of its hosts for which the eras differed.
    """
    context, dialect = call.operation.context, call.connection.dialect
    if len(eras := ERAS_BY_DIALECT.get(dialect, ())) > 1:
        candidates = (operations[MethodSignature(call.operation.protocol, call.method, era)] for era in eras)
        unknown_sizes = {
            candidate.era: _count_unknown_call_bytes(candidate, call)
            for candidate in candidates
            if not candidate.problem
        }
        best_eras = [era for era, size in unknown_sizes.items() if size == min(unknown_sizes.values())]
        hosts = [(dialect, address.rpartition(":")[0]) for address in (call.server, call.client)]
        host_eras = [context.eras_by_host.get(host) for host in hosts]
        era = next((era for era in host_eras if era in best_eras), best_eras[0])
        if len(best_eras) < len(unknown_sizes):
            if len(context.eras_by_host) > _MAX_HOST_COUNT:
                context.eras_by_host.clear()
            context.eras_by_host.update(dict.fromkeys(hosts, era))
        call.operation = operations[MethodSignature(call.operation.protocol, call.method, era)]
    if call_hook := attribution.CALL_HOOKS.get(call.method or ""):
        call_hook(call)


def _count_unknown_call_bytes(operation: Operation, call: Call) -> float:
    request_size = _count_unknown_bytes(operation.request_type, call.request_body)
    return request_size + _count_unknown_bytes(operation.response_type, call.response_body)


def _count_unknown_bytes(body_type: BodyType | None, body: bytes | None) -> float:
    """Return the size of the fields in `body` that `body_type` lacks or has with another wire type."""
    if body_type is None or not body:
        return 0
    try:
        message = body_type.parse(body)
    except BodyError:
        return math.inf
    size = len(message.SerializePartialToString())
    message.DiscardUnknownFields()
    return size - len(message.SerializePartialToString())
