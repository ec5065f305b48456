"""Reads protobuf fields by dotted path, so that the fields of interest can be listed in tables."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from yarnsniff.schema.body import BodyType

MAX_CACHED_BODY_SIZE = 64  # bodies up to this size repeat often, so values read from them are cached


def resolve_field_path(descriptor: Descriptor, path: str) -> FieldDescriptor | None:
    """Return the field at the dotted `path` in `descriptor`, or None if it does not exist."""
    name, _, rest = path.partition(".")
    field = descriptor.fields_by_name.get(name)
    if field is None or not rest:
        return field
    return resolve_field_path(field.message_type, rest) if field.message_type else None


def iter_typed_paths(
    descriptor: Descriptor, type_name: str, depth: int = 4, include_repeated: bool = False
) -> Iterator[str]:
    """Yield the paths of up to `depth` fields that lead to a message of type `type_name`."""
    for field in descriptor.fields:
        if field.message_type is None or (field.is_repeated and not include_repeated):
            continue
        if field.message_type.name == type_name:
            yield field.name
        elif depth > 1:
            yield from (
                f"{field.name}.{rest}"
                for rest in iter_typed_paths(field.message_type, type_name, depth - 1, include_repeated)
            )


def read_field_values(body_type: BodyType, body: bytes | None, path: str) -> list[Any]:
    """Return all values at `path` in `body`, flattening repeated fields. Return [] if `body` is invalid."""
    try:
        values = [body_type.view(path).FromString(body or b"")]
    except DecodeError:
        return []
    for name in path.split("."):
        if values and values[0].DESCRIPTOR.fields_by_name[name].is_repeated:
            values = [item for message in values for item in getattr(message, name)]
        else:
            values = [getattr(message, name) for message in values if message.HasField(name)]
    return values
