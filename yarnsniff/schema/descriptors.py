"""Traverses and edits FileDescriptorProto messages, before they are added to a descriptor pool."""

from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

DEFINITION_KINDS = ("message_type", "enum_type", "service")


def get_full_name(file: FileDescriptorProto, name: str) -> str:
    return f"{file.package}.{name}" if file.package else name


def iter_messages(file: FileDescriptorProto) -> Iterator[tuple[str, DescriptorProto]]:
    """Yield the full name and definition of every message in `file`, including nested ones."""
    pending = [(get_full_name(file, message.name), message) for message in file.message_type]
    while pending:
        name, message = pending.pop()
        pending += [(f"{name}.{nested.name}", nested) for nested in message.nested_type]
        yield name, message


def iter_type_names(file: FileDescriptorProto) -> Iterator[str]:
    yield from (get_full_name(file, enum.name) for enum in file.enum_type)
    for name, message in iter_messages(file):
        yield name
        yield from (f"{name}.{enum.name}" for enum in message.enum_type)


def filter_in_place(items: Any, predicate: Callable[[Any], bool]) -> None:
    """Delete the elements of the repeated field `items` for which `predicate` is false."""
    for index in reversed(range(len(items))):
        if not predicate(items[index]):
            del items[index]


def replace_type_references(files: list[FileDescriptorProto], old_name: str, new_name: str) -> None:
    """Redirect references to the type `old_name`, and to its nested types, to `new_name`."""
    for file in files:
        for item, attribute in iter_type_references(file):
            target = getattr(item, attribute)
            if f"{target}.".startswith(f".{old_name}."):
                setattr(item, attribute, f".{new_name}{target[len(old_name) + 1 :]}")


def iter_type_references(file: FileDescriptorProto) -> Iterator[tuple[Any, str]]:
    """Yield each field and method that refers to a type, with the attribute that holds the type name."""
    for _, message in iter_messages(file):
        yield from ((field, "type_name") for field in message.field if field.type_name)
    for service in file.service:
        yield from (
            (method, attribute) for method in service.method for attribute in ("input_type", "output_type")
        )
