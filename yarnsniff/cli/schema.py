"""The `schema` command: shows definitions, imports a schema from jars, and writes the Wireshark plugin."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import orjson
from google.protobuf.descriptor import Descriptor, EnumDescriptor, MethodDescriptor, ServiceDescriptor

from yarnsniff.cli.options import JSON_OPTION, ReadOptions
from yarnsniff.cli.output import open_output_file
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import ERAS, Schema, load_era, load_schema_file, proto_text
from yarnsniff.schema.file_format import MAGIC
from yarnsniff.text import escape_unprintable

Definition = Descriptor | EnumDescriptor | ServiceDescriptor | MethodDescriptor

_SOURCE_OPTION = click.option(
    "--schema",
    "source",
    default="v9",
    metavar="ERA|FILE",
    help=f"An imported schema, or one of {', '.join(ERAS)}.  [default: v9]",
)


@click.group()
def command() -> None:
    """Show a method or message; import a vendor's jars; write the Wireshark plugin."""


@command.command("list")
@_SOURCE_OPTION
@JSON_OPTION
def list_protocols(source: str, as_json: bool) -> None:
    """List the protocols, by their names on the wire."""
    schema = _load_schema(source)
    for protocol, service in schema.get_protocols().items():
        methods = [method.name for method in schema.get_service(protocol).methods]
        record = {"protocol": protocol, "service": service, "methods": methods}
        click.echo(
            orjson.dumps(record) if as_json else f"{len(methods):4} methods  {escape_unprintable(protocol)}"
        )


@command.command()
@click.argument("name")
@_SOURCE_OPTION
@JSON_OPTION
def show(name: str, source: str, as_json: bool) -> None:
    """Print a method, message, enum or protocol.

    NAME may lack its package and the ending Proto or PB, and its case does not matter: allocate,
    ApplicationMasterProtocol.allocate, ContainerStatus, ResourceTracker.
    """
    for index, definition in enumerate(_find_definitions(_load_schema(source), name)):
        if as_json:
            click.echo(orjson.dumps(_to_record(definition)))
        else:
            click.echo(
                "\n" * bool(index) + "\n".join(map(escape_unprintable, _format_definition(definition)))
            )


@command.command("import")
@click.argument("jars", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", default="hadoop.schema", show_default=True, type=click.Path(path_type=Path))
@click.option("--proto", type=click.Path(path_type=Path), help="Also write .proto text into this directory.")
def import_jars(jars: tuple[Path, ...], output: Path, proto: Path | None) -> None:
    """Make a file for --schema from jars, or from a directory such as $HADOOP_HOME. Needs no Java."""
    from yarnsniff.schema.importer.jars import read_release
    from yarnsniff.schema.importer.pipeline import build_schema_file, convert_to_release, write_proto_files

    _check_replaceable(output)
    release = read_release(jars)
    data = build_schema_file([release, convert_to_release(load_era("v9"))])
    if proto:
        write_proto_files(Schema(data, str(output)), proto)
    with open_output_file(str(output), ReadOptions()) as file:
        file.write(data)
    counts = f"{len(release.files)} descriptors and {len(release.protocols)} protocols"
    click.echo(escape_unprintable(f"Imported {counts}. Use them with --schema {output}"), err=True)


@command.command("wireshark")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--schema", "schema_path", metavar="FILE", help="Also include this imported schema.")
def write_wireshark_plugin(directory: Path, schema_path: str | None) -> None:
    """Write hrpc.lua, a Wireshark plugin for RPC version 9 that contains the schema, into DIRECTORY."""
    from yarnsniff.export.wireshark import PLUGIN_FILE_NAME, generate_plugin

    source = generate_plugin(load_schema_file(schema_path) if schema_path else None)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / PLUGIN_FILE_NAME
    with open_output_file(str(path), ReadOptions()) as file:
        file.write(source.encode())
    click.echo(escape_unprintable(f"Wrote {path}"), err=True)


def _check_replaceable(output: Path) -> None:
    if not output.parent.is_dir():
        raise YarnsniffError(f"{output.parent}: no such directory")
    if output.exists():
        with output.open("rb") as file:
            if not output.is_file() or file.read(len(MAGIC)) not in (MAGIC, b""):
                raise YarnsniffError(f"{output}: is not a schema file, so it is not overwritten")


def _load_schema(source: str) -> Schema:
    return load_era(source) if source in ERAS else load_schema_file(source)


def _iter_definitions(schema: Schema) -> Iterator[tuple[str, Definition]]:
    for file in map(schema.get_file, schema.files):
        pending: list[Any] = [*file.message_types_by_name.values(), *file.enum_types_by_name.values()]
        for definition in pending:
            pending += [*getattr(definition, "nested_types", ()), *getattr(definition, "enum_types", ())]
            yield definition.full_name, definition
    for protocol in schema.get_protocols():
        service = schema.get_service(protocol)
        for name in (protocol, service.full_name):
            yield name, service
            yield from ((f"{name}.{method.name}", method) for method in service.methods)


def _normalize_name(name: str) -> str:
    parts = name.strip().lower().replace("/", ".").split(".")
    return "".join(f".{part.removesuffix('proto').removesuffix('pb')}" for part in parts)


def _find_definitions(schema: Schema, name: str) -> list[Definition]:
    definitions = list(_iter_definitions(schema))
    matches = {
        definition.full_name: definition
        for full_name, definition in definitions
        if _normalize_name(full_name).endswith(_normalize_name(name))
    }
    if not matches:
        similar_names = difflib.get_close_matches(name, {definition.name for _, definition in definitions}, 1)
        hint = f"; did you mean {similar_names[0]}?" if similar_names else ""
        raise YarnsniffError(f"{schema.name} has no method or message {name}{hint}")
    return list(matches.values())


def _format_definition(definition: Definition) -> Iterable[str]:
    if not isinstance(definition, MethodDescriptor):
        return [f"// {definition.full_name}", *proto_text.format_definition(definition)]
    bodies = [
        line
        for side in (definition.input_type, definition.output_type)
        for line in ["", *_format_definition(side)]
    ]
    return [f"// {definition.full_name}", proto_text.format_method(definition), *bodies]


def _to_record(definition: Definition) -> dict[str, Any]:
    record = {"name": definition.full_name}
    if isinstance(definition, MethodDescriptor):
        return record | {
            "kind": "method",
            "request": _to_record(definition.input_type),
            "response": _to_record(definition.output_type),
        }
    if isinstance(definition, ServiceDescriptor):
        return record | {"kind": "service", "methods": [method.name for method in definition.methods]}
    if isinstance(definition, EnumDescriptor):
        return record | {"kind": "enum", "values": {value.name: value.number for value in definition.values}}
    fields = [
        {
            "name": field.name,
            "number": field.number,
            "label": proto_text.get_field_label(field),
            "type": proto_text.get_field_type_name(field),
        }
        for field in definition.fields
    ]
    return record | {"kind": "message", "fields": fields}
