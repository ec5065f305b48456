"""Links merged descriptor files: removes unused types, unresolved references and import cycles."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from yarnsniff.schema.descriptors import (
    DEFINITION_KINDS,
    filter_in_place,
    get_full_name,
    iter_messages,
    iter_type_names,
    iter_type_references,
)

Graph = dict[str, set[str]]


def prune_unused_types(files: list[FileDescriptorProto], root_names: set[str]) -> list[FileDescriptorProto]:
    """Remove all but the types and services in `root_names` and their dependencies. Drop empty files."""
    retained_names = root_names | _find_reachable(_build_type_graph(files), root_names)
    for file in files:
        for kind, item, name in list(_iter_definitions(file)):
            if name not in retained_names:
                getattr(file, kind).remove(item)
    return [file for file in files if any(_iter_definitions(file))]


def resolve_imports(files: list[FileDescriptorProto]) -> list[FileDescriptorProto]:
    """Set each file's imports from the types that it uses.

    Types that moved between releases can create an import cycle, in which case its files are split.
    """
    _remove_unresolved_references(files)
    imports, type_graph = _build_import_graph(files), _build_type_graph(files)
    cyclic_files = {name for name in imports if name in _find_reachable(imports, [name])}
    files = [
        part
        for file in files
        for part in (_split_file(file, type_graph) if file.name in cyclic_files else [file])
    ]
    for file, imported in zip(files, _build_import_graph(files).values(), strict=True):
        file.dependency.extend(sorted(imported))
    return files


def _iter_definitions(file: FileDescriptorProto) -> Iterator[tuple[str, Any, str]]:
    """Yield the kind, definition and full name of each top-level type and service of `file`."""
    return (
        (kind, item, get_full_name(file, item.name))
        for kind in DEFINITION_KINDS
        for item in getattr(file, kind)
    )


def _get_referenced_types(file: FileDescriptorProto) -> set[str]:
    return {getattr(item, attribute)[1:] for item, attribute in iter_type_references(file)}


def _build_type_graph(files: list[FileDescriptorProto]) -> Graph:
    """Return the dependency graph of the top-level types and services."""
    single_definition_files = {}
    for file in files:
        for kind, item, name in _iter_definitions(file):
            single_definition_files[name] = FileDescriptorProto(package=file.package)
            getattr(single_definition_files[name], kind).append(item)
    return _build_graph(single_definition_files)


def _build_import_graph(files: list[FileDescriptorProto]) -> Graph:
    return _build_graph({file.name: file for file in files})


def _build_graph(nodes: dict[str, FileDescriptorProto]) -> Graph:
    """Return, for each of `nodes`, the other nodes that define a type that it refers to."""
    defining_nodes = {name: node for node, file in nodes.items() for name in iter_type_names(file)}
    return {
        node: {defining_nodes.get(name, node) for name in _get_referenced_types(file)} - {node}
        for node, file in nodes.items()
    }


def _find_reachable(graph: Graph, start_nodes: Iterable[str]) -> set[str]:
    """Return the nodes that are reachable from `start_nodes` through at least one edge."""
    reachable: set[str] = set()
    while start_nodes := {target for node in start_nodes for target in graph.get(node, ())} - reachable:
        reachable.update(start_nodes)
    return reachable


def _split_file(file: FileDescriptorProto, type_graph: Graph) -> list[FileDescriptorProto]:
    """Split `file` into one file per type, or per group of mutually dependent types."""
    parts: dict[str, FileDescriptorProto] = {}
    for kind, item, name in _iter_definitions(file):
        group = min(
            [
                name,
                *(
                    other
                    for other in _find_reachable(type_graph, [name])
                    if name in _find_reachable(type_graph, [other])
                ),
            ]
        )
        part = parts.setdefault(
            group, FileDescriptorProto(name=f"{group}.proto", package=file.package or None)
        )
        getattr(part, kind).append(item)
    return list(parts.values())


def _remove_unresolved_references(files: list[FileDescriptorProto]) -> None:
    """Redeclare fields of undefined types as bytes or int32, and remove methods that use such types."""
    defined_names = {f".{name}" for file in files for name in iter_type_names(file)}
    for file in files:
        for service in file.service:
            filter_in_place(
                service.method, lambda method: {method.input_type, method.output_type} <= defined_names
            )
        for _, message in iter_messages(file):
            for field in message.field:
                if field.type_name and field.type_name not in defined_names:
                    field.type = Field.TYPE_INT32 if field.type == Field.TYPE_ENUM else Field.TYPE_BYTES
                    field.ClearField("type_name")
                    field.ClearField("default_value")
