"""Formats descriptors as `.proto` source, for display, protoc and Wireshark."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.descriptor import (
    Descriptor,
    EnumDescriptor,
    FieldDescriptor,
    FileDescriptor,
    MethodDescriptor,
    ServiceDescriptor,
)

from yarnsniff.schema.views import format_default_value

_SCALAR_TYPE_NAMES = {
    number: name.removeprefix("TYPE_").lower()
    for name, number in vars(FieldDescriptor).items()
    if name.startswith("TYPE_")
}


def format_proto_file(file: FileDescriptor) -> str:
    lines = ["// Generated from jars by `yarnsniff schema import`.", 'syntax = "proto2";']
    if file.package:
        lines.append(f"package {file.package};")
    lines += [f'import "{imported.name}";' for imported in file.dependencies]
    groups: list[Any] = [file.message_types_by_name, file.enum_types_by_name, file.services_by_name]
    lines += [line for group in groups for item in group.values() for line in ["", *format_definition(item)]]
    return "\n".join(lines) + "\n"


def format_definition(item: Descriptor | EnumDescriptor | ServiceDescriptor) -> Iterator[str]:
    """Return the source lines of a message, enum or service."""
    if isinstance(item, EnumDescriptor):
        return _format_block(
            f"enum {item.name}", (f"{value.name} = {value.number};" for value in item.values)
        )
    if isinstance(item, ServiceDescriptor):
        return _format_block(f"service {item.name}", map(format_method, item.methods))
    fields = sorted(item.fields, key=lambda field: field.number)
    nested_types: list[Any] = [*item.nested_types, *item.enum_types]
    nested_lines = [line for nested_type in nested_types for line in format_definition(nested_type)]
    return _format_block(
        f"message {item.name}", [*nested_lines, *(_format_field(field, item) for field in fields)]
    )


def format_method(method: MethodDescriptor) -> str:
    file = method.containing_service.file
    request, response = (
        _format_type_reference(message, file, None) for message in (method.input_type, method.output_type)
    )
    return f"rpc {method.name}({request}) returns ({response});"


def get_field_label(field: FieldDescriptor) -> str:
    return "repeated" if field.is_repeated else "required" if field.is_required else "optional"


def get_field_type_name(field: FieldDescriptor) -> str:
    target = field.message_type or field.enum_type
    return str(target.full_name) if target else _SCALAR_TYPE_NAMES[field.type]


def _format_block(header: str, lines: Iterable[str]) -> Iterator[str]:
    yield f"{header} {{"
    yield from (f"  {line}" for line in lines)
    yield "}"


def _format_field(field: FieldDescriptor, scope: Descriptor) -> str:
    target = field.message_type or field.enum_type
    type_name = _format_type_reference(target, scope.file, scope) if target else get_field_type_name(field)
    option = " [packed = true]" if field.is_packed else ""
    if field.has_default_value:
        quote = {FieldDescriptor.TYPE_STRING: _quote_string, FieldDescriptor.TYPE_BYTES: '"{}"'.format}
        option = f" [default = {quote.get(field.type, str)(format_default_value(field))}]"
    return f"{get_field_label(field)} {type_name} {field.name} = {field.number}{option};"


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _format_type_reference(
    target: Descriptor | EnumDescriptor, file: FileDescriptor, scope: Descriptor | None
) -> str:
    """Return the name of `target` relative to its package, or in full if it is in another or is shadowed."""
    if target.file.package != file.package:
        return f".{target.full_name}"
    name: str = target.full_name.removeprefix(f"{file.package}.")
    outer_name = name.partition(".")[0]
    while scope:
        if outer_name in scope.nested_types_by_name or outer_name in scope.enum_types_by_name:
            return f".{target.full_name}"
        scope = scope.containing_type
    return name
