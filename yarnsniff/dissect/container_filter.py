"""What `--container` selects: the calls that name a container in any field of their bodies."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from yarnsniff.dissect.call import Call
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import BodyType
from yarnsniff.schema.field_access import iter_typed_paths, read_field_values, resolve_field_path
from yarnsniff.wire.fields import as_text
from yarnsniff.yarn import ids
from yarnsniff.yarn.tokens import parse_token_identifier

_MAX_PATH_DEPTH = 5
_CONTAINER_ID = re.compile(r"(?:container_)?(?:e([0-9]{1,7})_)?([0-9]{1,19}(?:_[0-9]{1,13}){2,3})")

type _IdReader = Callable[[Any], str | None]


def _parse_token_container(identifier: bytes) -> str | None:
    return parse_token_identifier(identifier).container


# The fields that name a container without a ContainerIdProto.
_OTHER_PATHS: dict[str, _IdReader] = {
    "localizer_id": as_text,
    "start_container_request.container_token.identifier": _parse_token_container,
    "update_container_token.identifier": _parse_token_container,
    "increase_containers.identifier": _parse_token_container,
}


def make_container_predicate(selector: str) -> Callable[[str], bool]:
    """Return a predicate on container ids. `selector` is a container id, with or without its prefix."""
    if (expected := _parse_numbers(selector)) is None:
        raise YarnsniffError(f"{selector!r} is not an id like container_1700000000000_0001_01_000001")
    return lambda container_id: _parse_numbers(container_id) == expected


def iter_container_ids(call: Call) -> Iterator[str | None]:
    """Yield the id of each container that the request or the response of `call` names."""
    for body_type, body in ((call.request_type, call.request_body), (call.response_type, call.response_body)):
        if body_type is None or not body:
            continue
        if not body_type.is_protobuf:
            yield from _iter_avro_ids([call.request, call.response])
            return
        for path, read_id in _find_id_paths(body_type).items():
            yield from map(read_id, read_field_values(body_type, body, path))


def _parse_numbers(container_id: str) -> tuple[int, ...] | None:
    match = _CONTAINER_ID.fullmatch(container_id)
    return match and (int(match[1] or 0), *map(int, match[2].split("_")))


@lru_cache(maxsize=4096)
def _find_id_paths(body_type: BodyType) -> dict[str, _IdReader]:
    descriptor = body_type.descriptor
    readers = {
        path: read_id for path, read_id in _OTHER_PATHS.items() if resolve_field_path(descriptor, path)
    }
    paths = iter_typed_paths(descriptor, "ContainerIdProto", _MAX_PATH_DEPTH, include_repeated=True)
    return readers | dict.fromkeys(paths, ids.format_container_id)


def _iter_avro_ids(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.keys() == {"appID", "id"}:
        yield ids.format_container_id(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_avro_ids(item)
