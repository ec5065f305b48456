"""Builds a schema file from the descriptors of releases, and exports a schema as `.proto` files."""

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from yarnsniff.schema.catalog import Schema
from yarnsniff.schema.file_format import pack_schema_file, to_stored_file
from yarnsniff.schema.importer.jars import ReleaseDescriptors
from yarnsniff.schema.importer.merge import merge_releases
from yarnsniff.schema.proto_text import format_proto_file


def convert_to_release(schema: Schema) -> ReleaseDescriptors:
    files = [FileDescriptorProto.FromString(file.descriptor) for file in schema.files.values()]
    return ReleaseDescriptors(files, dict(schema.get_protocols()))


def build_schema_file(releases: Sequence[ReleaseDescriptors]) -> bytes:
    """Return the schema file of `releases`, merged in order of precedence, after checking that it loads."""
    merged = merge_releases(releases)
    data = pack_schema_file({file.name: to_stored_file(file) for file in merged.files}, merged.protocols)
    schema = Schema(data, "the imported schema")
    for name in schema.files:
        schema.get_file(name)
    return data


def write_proto_files(schema: Schema, directory: Path) -> None:
    """Write `schema` to `directory` as `.proto` files, and its methods and their types as methods.tsv."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in schema.files:
        (directory / name).write_text(format_proto_file(schema.get_file(name)), encoding="utf-8")
    rows = [
        f"{protocol}\t{method.name}\t{method.input_type.full_name}\t{method.output_type.full_name}\n"
        for protocol in schema.get_protocols()
        for method in schema.get_service(protocol).methods
    ]
    (directory / "methods.tsv").write_text("".join(sorted(rows)), encoding="utf-8")
