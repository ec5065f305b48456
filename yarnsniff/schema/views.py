"""Builds message classes that parse another type's bytes with fewer fields, or leave fields unparsed."""

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

_FLAT_TYPES = {
    FieldDescriptor.TYPE_MESSAGE: FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_STRING: FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_ENUM: FieldDescriptor.TYPE_INT32,
}
_view_numbers = itertools.count()


class DescriptorBuilder:
    """Builds a message type with the name of `original`, in a new package of the same pool."""

    def __init__(self, original: Descriptor) -> None:
        self._original = original
        self._message = DescriptorProto(name=original.name)
        self._imports: set[str] = set()

    def add_flat_field(self, field: FieldDescriptor, name: str, is_repeated: bool | None = None) -> None:
        """Add `field` as `name`, with a message or string declared as bytes, and an enum as int32."""
        self._declare_field(field, name, is_repeated).type = _FLAT_TYPES.get(field.type, field.type)

    def add_field(
        self,
        field: FieldDescriptor,
        name: str,
        message: Descriptor | None = None,
        is_repeated: bool | None = None,
    ) -> None:
        """Add `field` as `name`, with its own type or with `message` as its type."""
        added = self._declare_field(field, name, is_repeated)
        if target := message or field.message_type or field.enum_type:
            added.type_name = f".{target.full_name}"
            self._imports.add(target.file.name)
        if field.has_default_value:
            added.default_value = format_default_value(field)

    def _declare_field(self, field: FieldDescriptor, name: str, is_repeated: bool | None) -> Any:
        """`is_repeated` overrides the field's label, unless it is None."""
        is_repeated = field.is_repeated if is_repeated is None else is_repeated
        label = "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"
        added = self._message.field.add(name=name, number=field.number, type=field.type, label=label)
        if field.is_packed:
            added.options.packed = True
        return added

    def build(self) -> Descriptor:
        name = f"yarnsniff_view{next(_view_numbers)}"
        file = FileDescriptorProto(name=name, package=name, dependency=self._imports)
        file.message_type.append(self._message)
        added = self._original.file.pool.AddSerializedFile(file.SerializeToString())
        descriptor: Descriptor = added.message_types_by_name[self._original.name]
        return descriptor


@cache
def get_flat_class(message: Descriptor) -> type[Message]:
    """Return a class that parses only the top level of `message`, and accepts any bytes as a string."""
    builder = DescriptorBuilder(message)
    for field in message.fields:
        builder.add_flat_field(field, field.name)
    return GetMessageClass(builder.build())


@cache
def find_nested_types(message: Descriptor) -> frozenset[Descriptor]:
    """Return `message`, and the type of each message that it can contain at any depth."""
    found, pending = {message}, [message]
    while pending:
        children = {field.message_type for field in pending.pop().fields if field.message_type} - found
        found |= children
        pending += children
    return frozenset(found)


def build_view_class(message: Descriptor, paths: Iterable[str], raw: Iterable[str]) -> type[Message]:
    """Return a class with only the dotted `paths` of `message`, and the message fields `raw` as bytes."""
    return GetMessageClass(
        _build_view_descriptor(message, dict.fromkeys(paths, False) | dict.fromkeys(raw, True))
    )


def _build_view_descriptor(message: Descriptor, paths: dict[str, bool]) -> Descriptor:
    """Build the descriptor of a view. `paths` maps each dotted path to whether it is left unparsed."""
    builder = DescriptorBuilder(message)
    for field in message.fields:
        prefix = f"{field.name}."
        nested_paths = {
            path.removeprefix(prefix): raw for path, raw in paths.items() if path.startswith(prefix)
        }
        if field.message_type and paths.get(field.name):
            builder.add_flat_field(field, field.name)
        elif field.name in paths:
            builder.add_field(field, field.name)
        elif field.message_type and nested_paths:
            builder.add_field(field, field.name, _build_view_descriptor(field.message_type, nested_paths))
    return builder.build()


def format_default_value(field: FieldDescriptor) -> str:
    """Return the default of `field` in the form of `FieldDescriptorProto.default_value`."""
    value: Any = field.default_value
    if field.enum_type:
        return str(field.enum_type.values_by_number[value].name)
    if isinstance(value, bytes):
        return "".join(f"\\{byte:03o}" for byte in value)
    return value if isinstance(value, str) else str(value).lower()
