"""Reads captures, modifies their calls, and runs a diagnosis over them."""

from copy import copy
from dataclasses import replace

import yarnsniff
from tests.support import CAPTURES
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.dissect import Call


def read_results(name):
    return list(yarnsniff.read(CAPTURES / name).results())


def read_calls(name, method):
    return [call for call in read_results(name) if isinstance(call, Call) and call.method == method]


def diagnose(results, now=None, **options):
    """Return the findings for `results` as dicts. `options` are passed to `Diagnosis`."""
    diagnosis = Diagnosis(**options)
    diagnosis.feed(results)
    diagnosis.finish(now)
    return [finding.to_dict() for finding in diagnosis.get_findings()]


def get_finding_names(findings):
    return sorted(finding["finding"] for finding in findings)


def copy_call(call, request=None, response=None, time_offset=0.0, **error_fields):
    """Return a copy of `call`, with the fields of `request` and `response` replacing its own.

    `time_offset` is added to its timestamps. With `error_fields`, the response becomes an error.
    """
    result = copy(call)
    result.time, result.end_time = call.time + time_offset, call.end_time + time_offset
    if request:
        body = call.request_type.from_dict(call.request_type.to_dict(call.request_body, True) | request)
        result.rpc_request = replace(call.rpc_request, body=body, size=len(body))
    if response:
        body = call.response_type.from_dict(call.response_type.to_dict(call.response_body, True) | response)
        result.rpc_response = replace(call.rpc_response, body=body, size=len(body))
    if error_fields:
        result.rpc_response = replace(call.rpc_response, status="ERROR", body=None, **error_fields)
    return result
