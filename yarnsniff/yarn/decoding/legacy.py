"""Translates the bodies of releases before 2.1 to and from the field names of RPC version 9."""

from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.descriptor import Descriptor

from yarnsniff.yarn.decoding import avro
from yarnsniff.yarn.decoding.records import get_list
from yarnsniff.yarn.protocols import Fields, Method

CURRENT_ERA, AVRO_ERA = "v9", "avro"
ATTEMPT_FIELD = "application_attempt_id"  # in each call to the RM, until the AM's token replaced it

_LEGACY_NAMES = {"resource_name": "host_name"}
_CURRENT_NAMES = {legacy: current for current, legacy in _LEGACY_NAMES.items()}
# The message in which each of these responses nested its fields.
_RESPONSE_WRAPPERS = ("AM_response", "heartbeat_response", "registration_response")
# The field and value that replaced `reboot: true`.
_REBOOT_COMMANDS: dict[str, Fields] = {
    Method.ALLOCATE: {"a_m_command": "AM_RESYNC"},
    Method.NODE_HEARTBEAT: {"nodeAction": "REBOOT"},
    Method.REGISTER_NODE: {"nodeAction": "REBOOT"},
}
_RESPONSE_CONVERTERS: dict[str, Callable[[Fields], Fields]] = {
    Method.FINISH_AM: lambda response: {"isUnregistered": False} | response,  # the AM may keep calling
    "getContainerStatus": lambda response: {"status": get_list(response, "status")} if response else {},
}


def list_name_variants(name: str) -> list[str]:
    """Return `name`, a field name in version 9, and the name that the field had earlier, if it differs."""
    return list(dict.fromkeys((name, _LEGACY_NAMES.get(name, name))))


def list_path_variants(path: str) -> list[str]:
    """Return `path`, a dotted path in version 9's names, and the forms that it had in earlier releases."""
    legacy_path = ".".join(_LEGACY_NAMES.get(name, name) for name in path.split("."))
    return list(
        dict.fromkeys((path, legacy_path, *(f"{wrapper}.{legacy_path}" for wrapper in _RESPONSE_WRAPPERS)))
    )


def expand_paths(paths: Iterable[str]) -> list[str]:
    """Return every path that normalization reads to produce the fields at `paths`."""
    return [variant for path in (*paths, "reboot") for variant in list_path_variants(path)]


def normalize_request(era: str, method: str, request: Fields) -> Fields:
    """Return `request` with version 9's field names."""
    if era == AVRO_ERA:
        return avro.normalize_request(method, request)
    if era == CURRENT_ERA or "ask" not in request:
        return request
    asks = [{_CURRENT_NAMES.get(name, name): value for name, value in ask.items()} for ask in request["ask"]]
    return request | {"ask": asks}


def normalize_response(era: str, method: str, response: Fields) -> Fields:
    """Return a successful `response` with version 9's field names and structure."""
    if era == CURRENT_ERA:
        return response
    fields = avro.normalize_response(method, response) if era == AVRO_ERA else dict(response)
    for wrapper in _RESPONSE_WRAPPERS:
        fields |= fields.pop(wrapper, {})
    if fields.pop("reboot", False):
        fields |= _REBOOT_COMMANDS.get(method, {})
    return _RESPONSE_CONVERTERS.get(method, dict)(fields)


def replace_response_fields(response: Fields, fields: Fields) -> Fields:
    """Return `response`, which is not normalized, with `fields` set. An empty list removes its field."""
    for wrapper in _RESPONSE_WRAPPERS:
        if wrapper in response:
            return response | {wrapper: replace_response_fields(response[wrapper], fields)}
    return {name: value for name, value in (response | fields).items() if value != []}


def denormalize_request(
    era: str, message: Descriptor, request: Fields, attempt_id: str | None = None
) -> Fields:
    """Return `request` with only the fields that `message` has in `era`, under that era's names.

    `attempt_id` is sent as the caller, unless `request` names one.
    """
    if era == CURRENT_ERA:
        return request
    fields: Fields = _restrict_fields(message, ({ATTEMPT_FIELD: attempt_id} if attempt_id else {}) | request)
    return fields


def _restrict_fields(message: Descriptor | None, value: Any) -> Any:
    if isinstance(value, list):
        return [_restrict_fields(message, item) for item in value]
    if message is None or not isinstance(value, dict):
        return value
    fields, restricted = message.fields_by_name, {}
    for name, item in value.items():
        if field := fields.get(name) or fields.get(_LEGACY_NAMES.get(name, "")):
            restricted[field.name] = _restrict_fields(field.message_type, item)
        elif name.isdigit():  # an unknown field, which is addressed by its number
            restricted[name] = item
    return restricted
