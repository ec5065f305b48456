"""Formats YARN ids as in Hadoop's logs, from a Message or its dict form, and parses them to the dict form."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from yarnsniff.errors import YarnsniffError

CONTAINER_SEQUENCE_BITS = 40  # the higher bits of a container id hold the ResourceManager's epoch
_APPLICATION_PATTERN = r"(?P<time>[0-9]{1,19})_(?P<application>[0-9]{1,10})"
_ATTEMPT_PATTERN = _APPLICATION_PATTERN + r"_(?P<attempt>[0-9]{1,10})"
CONTAINER_ID_PATTERN = r"(?:e(?P<epoch>[0-9]{1,7})_)?" + _ATTEMPT_PATTERN + r"_(?P<container>[0-9]{1,13})"

_FieldGetter = Callable[[Any, str, Any], Any]


def _select_getter(fields: Any) -> _FieldGetter:
    """Return a function `get(fields, name, default)` for a dict or a Message."""
    return dict.get if isinstance(fields, dict) else getattr


def _format_application_part(fields: Any, get: _FieldGetter) -> str:
    """Return the `timestamp_sequence` part that all ids of an application share."""
    timestamp = get(fields, "cluster_timestamp", 0) or get(
        fields, "clusterTimeStamp", 0
    )  # the second is Avro's
    return f"{timestamp}_{get(fields, 'id', 0):04d}"


def format_application_id(fields: Any) -> str:
    return f"application_{_format_application_part(fields, _select_getter(fields))}"


def format_attempt_id(fields: Any) -> str:
    get = _select_getter(fields)
    application = _format_application_part(get(fields, "application_id", {}), get)
    return f"appattempt_{application}_{get(fields, 'attemptId', 0):06d}"


def format_container_id(fields: Any) -> str:
    get = _select_getter(fields)
    epoch, number = divmod(get(fields, "id", 0), 1 << CONTAINER_SEQUENCE_BITS)
    if get is not getattr and "appID" in fields:  # the Avro format, which predates attempts
        return f"container_{_format_application_part(fields['appID'], get)}_{number:06d}"
    attempt = get(fields, "app_attempt_id", {})
    application = get(attempt, "application_id", {})
    prefix = _format_container_prefix(
        epoch,
        get(application, "cluster_timestamp", 0),
        get(application, "id", 0),
        get(attempt, "attemptId", 0),
    )
    return f"{prefix}{number:06d}"


@lru_cache(maxsize=4096)
def _format_container_prefix(epoch: int, timestamp: int, application: int, attempt: int) -> str:
    epoch_part = f"e{epoch:02d}_" if epoch > 0 else ""
    return f"container_{epoch_part}{timestamp}_{application:04d}_{attempt:02d}_"


def parse_application_id(text: str) -> dict[str, Any]:
    return _build_application_fields(
        _parse_numbers(f"application_{_APPLICATION_PATTERN}", text, "application_1700000000000_0001")
    )


def parse_attempt_id(text: str) -> dict[str, Any]:
    return _build_attempt_fields(
        _parse_numbers(f"appattempt_{_ATTEMPT_PATTERN}", text, "appattempt_1700000000000_0001_000001")
    )


def parse_container_id(text: str) -> dict[str, Any]:
    numbers = _parse_numbers(
        f"container_{CONTAINER_ID_PATTERN}", text, "container_1700000000000_0001_01_000001"
    )
    number = numbers["epoch"] << CONTAINER_SEQUENCE_BITS | numbers["container"]
    return {"app_attempt_id": _build_attempt_fields(numbers), "id": number}


@lru_cache(maxsize=16384)
def get_application_id(text: str) -> str | None:
    """Return the application id of the application, attempt, container or job id `text`, or None."""
    match = re.match(
        rf"(?:application|appattempt|job|container(?:_e[0-9]+)?)_{_APPLICATION_PATTERN}(?:_|$)", text
    )
    return match and f"application_{int(match['time'])}_{int(match['application']):04d}"


def get_attempt_id(container_id: str) -> str | None:
    """Return the attempt id within `container_id`, or None if that is malformed or predates attempts."""
    try:
        return format_attempt_id(parse_container_id(container_id)["app_attempt_id"])
    except YarnsniffError:
        return None


def _parse_numbers(pattern: str, text: str, example: str) -> dict[str, int]:
    """Return the named groups of `pattern` in `text` as integers. An error message shows `example`."""
    match = re.fullmatch(pattern, text.strip())
    if not match:
        raise YarnsniffError(f"{text!r} is not an id like {example}")
    return {name: int(digits) for name, digits in match.groupdict("0").items()}


def _build_application_fields(numbers: dict[str, int]) -> dict[str, Any]:
    return {"id": numbers["application"], "cluster_timestamp": numbers["time"]}


def _build_attempt_fields(numbers: dict[str, int]) -> dict[str, Any]:
    return {"application_id": _build_application_fields(numbers), "attemptId": numbers["attempt"]}
