"""Collects the secrets of every call, regardless of the filter, and masks their repeats in the results."""

import re
from collections import defaultdict
from collections.abc import Iterable

from yarnsniff.dissect.call import Call, group_calls
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.dissect.records import Notice
from yarnsniff.dissect.summary import COMPLETED_STATUS_MARKER
from yarnsniff.schema.masking.known import KnownSecrets, find_values
from yarnsniff.schema.masking.matcher import ClassifiedValue
from yarnsniff.schema.masking.values import classify_names, classify_text
from yarnsniff.wire.v9 import ERA
from yarnsniff.yarn.protocols import Method

_HEALTHY = b"\x08\x01\x12\x00\x18"  # in a NodeHealthStatusProto: healthy, with an empty report
_search_diagnostics = re.compile(re.escape(COMPLETED_STATUS_MARKER) + rb"[^\0]").search
_LAUNCH_METHODS = (Method.SUBMIT_APPLICATION, Method.REGISTER_AM)


def collect_values(catalog: OperationCatalog, results: Iterable[Call | Notice]) -> set[ClassifiedValue]:
    """Return the masked values in the unscanned requests, and in the responses of `results`."""
    values: set[ClassifiedValue] = set()
    calls = group_calls(results)
    requests, catalog.unscanned_requests = catalog.unscanned_requests, defaultdict(list)
    for operation, bodies in requests.items():
        if operation.request_type:
            is_heartbeat = operation.method == Method.NODE_HEARTBEAT and operation.era == ERA
            values |= find_values(
                operation.request_type, _select_heartbeats(bodies) if is_heartbeat else bodies
            )
    for operation, group in calls.items():
        if operation.response_type:
            values |= find_values(operation.response_type, _list_response_bodies(group))
        for error in {response.error for call in group if (response := call.rpc_response) and response.error}:
            values.update(classify_text(error))
        if operation.method in _LAUNCH_METHODS:
            values.update(classify_names({call.connection.user or "" for call in group}))
        if operation.request_type and operation.era != ERA:  # the era may have changed since the request
            values |= find_values(operation.request_type, _list_request_bodies(group))
    return values


def mask_repeats(secrets: KnownSecrets, results: list[Call | Notice]) -> None:
    """Set `masked_bodies` of each call that may repeat a secret, and mask the detail of each notice."""
    if secrets.is_empty:
        return
    for result in results:
        if type(result) is Notice:
            result.detail = secrets.mask_text(result.detail)
    for operation, group in group_calls(results).items():
        request_type, response_type = operation.request_type, operation.response_type
        if request_type and not secrets.is_repeated_in(request_type, _list_request_bodies(group)):
            request_type = None
        if response_type and not secrets.is_repeated_in(response_type, _list_response_bodies(group)):
            response_type = None
        for call in group if request_type or response_type else ():
            request, response = call.request_body, call.response_body
            call.masked_bodies = (
                secrets.replace_in_body(request_type, request) if request_type and request else request,
                secrets.replace_in_body(response_type, response) if response_type and response else response,
            )


def _select_heartbeats(bodies: list[bytes]) -> list[bytes]:
    """Return the heartbeats that report a container's diagnostics or a health problem. Few do."""
    return [
        body
        for body in bodies
        if body.rfind(_HEALTHY) < 0
        or (body.rfind(COMPLETED_STATUS_MARKER) >= 0 and _search_diagnostics(body))
    ]


def _list_request_bodies(calls: list[Call]) -> list[bytes]:
    return [body for call in calls if call.rpc_request and (body := call.rpc_request.body) is not None]


def _list_response_bodies(calls: list[Call]) -> list[bytes]:
    """Return the distinct bodies, since most responses repeat."""
    return list({body: None for call in calls if call.rpc_response and (body := call.rpc_response.body)})
