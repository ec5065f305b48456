"""Translates the bodies of branch MR-279's Avro calls to the field names of RPC version 9.

Only the calls between clients, ApplicationMasters and the ResourceManager are translated. The others become
empty, as do bodies of a protocol that was learned from the wire and has another structure.
"""

from collections.abc import Callable

from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Method

_FINAL_STATUSES = {"COMPLETED": "APP_SUCCEEDED", "FAILED": "APP_FAILED", "KILLED": "APP_KILLED"}

type _Converter = Callable[[Fields], Fields]


def _convert_allocate_request(request: Fields) -> Fields:
    asks = [
        {
            "priority": ask["priority"],
            "resource_name": ask["hostName"],
            "capability": ask["capability"],
            "num_containers": ask["numContainers"],
        }
        for ask in request["ask"]
    ]
    return {
        "ask": asks,
        "release": [ids.format_container_id(container["id"]) for container in request["release"]],
    }


def _convert_allocate_response(response: Fields) -> Fields:
    """Split `containers`, which lists the granted and the completed ones together."""
    granted, completed = [], []
    for container in response["containers"]:
        container_id = ids.format_container_id(container["id"])
        if container["state"] == "COMPLETE":
            completed.append({"container_id": container_id})
        else:
            granted.append({"id": container_id, "resource": container["resource"]})
    return {
        "response_id": response["responseId"],
        "reboot": response["reboot"],
        "allocated_containers": granted,
        "completed_container_statuses": completed,
    }


def _convert_submission(request: Fields) -> Fields:
    context = request["context"]
    fields = {"application_name": context.get("applicationName"), "queue": context.get("queue")}
    return {"application_submission_context": fields}


def _convert_finish(request: Fields) -> Fields:
    return {"final_application_status": _FINAL_STATUSES.get(request["applicationMaster"]["state"])}


_REQUEST_CONVERTERS: dict[str, _Converter] = {
    Method.ALLOCATE: _convert_allocate_request,
    Method.SUBMIT_APPLICATION: _convert_submission,
    Method.FINISH_AM: _convert_finish,
}


def _convert(converter: _Converter | None, fields: Fields) -> Fields:
    try:
        return converter(fields) if converter else {}
    except LookupError, TypeError, AttributeError, ValueError:
        return {}


def normalize_request(method: str, request: Fields) -> Fields:
    return _convert(_REQUEST_CONVERTERS.get(method), request)


def normalize_response(method: str, response: Fields) -> Fields:
    return _convert(_convert_allocate_response if method == Method.ALLOCATE else None, response)
