"""Merges one or more releases into a schema that both Python's descriptor pool and protoc accept.

Java resolves each file separately, so Hadoop's descriptors contain conflicting names and incorrect imports.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from yarnsniff.schema.descriptors import (
    DEFINITION_KINDS,
    filter_in_place,
    get_full_name,
    iter_messages,
    iter_type_names,
    replace_type_references,
)
from yarnsniff.schema.importer.jars import ReleaseDescriptors
from yarnsniff.schema.importer.linker import prune_unused_types, resolve_imports


def merge_releases(releases: Sequence[ReleaseDescriptors]) -> ReleaseDescriptors:
    """Merge `releases` in order of precedence. Each adds the missing types, fields, values and methods."""
    files: dict[str, FileDescriptorProto] = {}
    definitions: dict[str, Any] = {}
    protocols: dict[str, str] = {}
    _rename_conflicting_types(releases)
    for release in releases:
        for file in sorted(release.files, key=lambda file: file.name):
            _normalize_file(file)
            _add_file(file, files, definitions)
        protocols = release.protocols | protocols
    root_names = {name for file in releases[0].files for name in iter_type_names(file)} | set(
        protocols.values()
    )
    merged = prune_unused_types(sorted(files.values(), key=lambda file: file.name), root_names)
    _resolve_enum_value_conflicts(merged)
    merged = resolve_imports(merged)
    services = {get_full_name(file, service.name) for file in merged for service in file.service}
    return ReleaseDescriptors(
        merged, {name: protocols[name] for name in sorted(protocols) if protocols[name] in services}
    )


def _normalize_file(file: FileDescriptorProto) -> None:
    """Reduce `file` to plain proto2. Maps and oneofs become the ordinary fields that they are on the wire."""
    for _, message in iter_messages(file):
        _clear_fields(
            message,
            "options",
            "oneof_decl",
            "extension",
            "extension_range",
            "reserved_range",
            "reserved_name",
        )
        filter_in_place(message.field, lambda field: field.type != Field.TYPE_GROUP)
        for field in message.field:
            packed = field.options.packed
            _clear_fields(field, "options", "oneof_index", "json_name", "proto3_optional")
            if packed:
                field.options.packed = True
    for enum in [
        *file.enum_type,
        *(enum for _, message in iter_messages(file) for enum in message.enum_type),
    ]:
        values = {value.number: value.name for value in reversed(enum.value)}
        _clear_fields(enum, "options", "value", "reserved_range", "reserved_name")
        for number, name in reversed(values.items()):
            enum.value.add(name=name, number=number)
    for service in file.service:
        _clear_fields(service, "options")
        for method in service.method:
            _clear_fields(method, "options", "client_streaming", "server_streaming")


def _clear_fields(item: Any, *names: str) -> None:
    for name in names:
        item.ClearField(name)


def _rename_conflicting_types(releases: Sequence[ReleaseDescriptors]) -> None:
    """Append `__FILE` to a type name that several files define differently. YARN's file keeps the name."""
    conflicts: dict[str, set[str]] = {}
    for release in releases:
        definitions: dict[str, dict[str, Any]] = {}
        for file in release.files:
            for item in _list_types(file):
                definitions.setdefault(get_full_name(file, item.name), {})[_get_file_stem(file)] = item
        for name, by_file in definitions.items():
            if len({item.SerializeToString() for item in by_file.values()}) > 1:
                conflicts.setdefault(name, set()).update(by_file)
    for stems in conflicts.values():
        stems.remove(min(stems, key=lambda stem: (not stem.startswith("yarn"), stem)))
    for release in releases:
        for file in release.files:
            for item in _list_types(file):
                name = get_full_name(file, item.name)
                if _get_file_stem(file) in conflicts.get(name, ()):
                    item.name += f"__{_get_file_stem(file)}"
                    dependents = [
                        dependent
                        for dependent in release.files
                        if dependent is file or file.name in dependent.dependency
                    ]
                    replace_type_references(dependents, name, get_full_name(file, item.name))


def _list_types(file: FileDescriptorProto) -> list[Any]:
    return [*file.message_type, *file.enum_type]


def _get_file_stem(file: FileDescriptorProto) -> str:
    return re.sub(r"\W", "_", PurePosixPath(file.name).stem, flags=re.ASCII)


def _add_file(
    file: FileDescriptorProto, files: dict[str, FileDescriptorProto], definitions: dict[str, Any]
) -> None:
    """Add the definitions of `file` to `files`, or merge them into their entries in `definitions`."""
    name = f"{_get_file_stem(file)}.proto"
    while name in files and files[name].package != file.package:
        name = name.replace(".proto", "_.proto")
    for kind in DEFINITION_KINDS:
        for item in getattr(file, kind):
            full_name = get_full_name(file, item.name)
            if full_name in definitions:
                _merge_definition(definitions[full_name], item)
                continue
            if name not in files:
                files[name] = FileDescriptorProto(name=name, package=file.package or None)
            definitions[full_name] = getattr(files[name], kind).add()
            definitions[full_name].CopyFrom(item)


def _merge_definition(target: Any, source: Any) -> None:
    """Add to the message, enum or service `target` the members that only `source` has."""
    if type(target) is not type(source):
        return
    for part in ("nested_type", "enum_type", "method", "field", "value"):
        for item in getattr(source, part, ()):
            siblings = getattr(target, part)
            key = "number" if part in ("field", "value") else "name"
            existing = next(
                (sibling for sibling in siblings if getattr(sibling, key) == getattr(item, key)), None
            )
            if existing is not None:
                _merge_definition(existing, item)
                continue
            if any(sibling.name == item.name for sibling in siblings):
                item.name += f"_{item.number}"
            if part == "field" and item.label == Field.LABEL_REQUIRED:
                item.label = Field.LABEL_OPTIONAL
            siblings.append(item)


def _resolve_enum_value_conflicts(files: list[FileDescriptorProto]) -> None:
    """Move an enum into a wrapper message if one of its value names is already used in the package.

    In protobuf, enum values belong to the scope that encloses their enum.
    """
    used_names = {name for file in files for name in iter_type_names(file)}
    for file in files:
        for enum in list(file.enum_type):
            values = {get_full_name(file, value.name) for value in enum.value}
            if used_names.isdisjoint(values):
                used_names |= values
                continue
            scope = f"{enum.name}Scope"
            while get_full_name(file, scope) in used_names:
                scope += "_"
            replace_type_references(
                files, get_full_name(file, enum.name), get_full_name(file, f"{scope}.{enum.name}")
            )
            file.message_type.add(name=scope).enum_type.append(enum)
            file.enum_type.remove(enum)
