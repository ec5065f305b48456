"""Reads protobuf descriptors and protocol names from jars, without Java."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message

from yarnsniff.errors import YarnsniffError
from yarnsniff.schema.encoding import BodyError
from yarnsniff.schema.importer.class_file import JavaClass, parse_class

GENERATED_CLASS_MARKER = b"internalBuildGeneratedFileFrom"
_BLOCKING_INTERFACE_SUFFIX = "$BlockingInterface"
PROTOCOL_INFO = "org.apache.hadoop.ipc.ProtocolInfo"
DESCRIPTOR_START = re.compile(r"\n[^\n]{1,300}?\.proto|\n\n.{4}\.proto", re.DOTALL)
# Shaded libraries, test protocols and CSI's gRPC, none of which is used over Hadoop RPC.
IRRELEVANT_JARS = re.compile(
    r"hadoop-shaded-|hadoop-client-(runtime|minicluster)|hadoop-yarn-csi|-tests\.jar$"
)
RELEVANT_CLASS = re.compile(r"(?!org/apache/hadoop/ipc/protobuf/Test)([^$]*|.*\$BlockingInterface)\.class")
MAX_INTERFACE_SIZE = 16 << 10  # protocol interfaces are nearly empty, so larger classes are not parsed
MAX_CLASS_SIZE = 64 << 20
# The exceptions of zipfile, its decompressors and the class file parser.
_JAR_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    BodyError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    RuntimeError,
)


@dataclass
class ReleaseDescriptors:
    files: list[FileDescriptorProto]
    protocols: dict[str, str]  # name on the wire -> full name of its service


def read_release(paths: Iterable[Path]) -> ReleaseDescriptors:
    """Read the descriptors and protocol names in `paths`, which are jars or directory trees with jars."""
    paths = list(paths)
    classes: dict[str, JavaClass] = {}
    for path in paths:
        for jar in _list_jars(path) if path.is_dir() else [path]:
            for java_class in _iter_classes(jar, is_required=jar == path or jar.name.startswith("hadoop-")):
                classes.setdefault(java_class.name, java_class)
    files = {name: file for name, java_class in classes.items() if (file := _extract_descriptor(java_class))}
    if not files:
        raise YarnsniffError(f"{', '.join(map(str, paths))}: no jar with protobuf descriptors")
    return ReleaseDescriptors(list(files.values()), _find_protocols(classes, files))


def _list_jars(directory: Path) -> list[Path]:
    """Return the relevant jars under `directory`. Shaded client jars duplicate others, so they come last."""
    jars = [jar for jar in directory.rglob("*.jar") if jar.is_file() and not IRRELEVANT_JARS.search(jar.name)]
    return sorted(jars, key=lambda jar: (jar.name.startswith("hadoop-client-"), jar.name))


def _iter_classes(path: Path, is_required: bool) -> Iterator[JavaClass]:
    """Yield a jar's generated classes and interfaces. Unless `is_required`, skip a jar with no service."""
    file = path.open("rb")  # outside the try, so that only later OSErrors count as corruption
    try:
        with file, zipfile.ZipFile(file) as jar:
            if not is_required and not any(
                name.endswith(f"{_BLOCKING_INTERFACE_SUFFIX}.class") for name in jar.namelist()
            ):
                return
            for entry in jar.infolist():
                if not RELEVANT_CLASS.fullmatch(entry.filename):
                    continue
                if entry.file_size > MAX_CLASS_SIZE:
                    raise ValueError(f"{entry.filename} exceeds {MAX_CLASS_SIZE >> 20} MiB")
                data = jar.read(entry)
                if GENERATED_CLASS_MARKER in data:
                    yield parse_class(data)
                elif len(data) < MAX_INTERFACE_SIZE and (java_class := parse_class(data)).is_interface:
                    yield java_class
    except _JAR_ERRORS as error:
        raise YarnsniffError(f"{path}: not a readable jar ({str(error) or 'truncated'})") from error


def _extract_descriptor(java_class: JavaClass) -> FileDescriptorProto | None:
    """Return the file descriptor in the string constants of `java_class`, or None.

    protoc splits a descriptor into several strings. A prefix may also parse, so the longest valid one is
    used.
    """
    start = next(
        (index for index, text in enumerate(java_class.strings) if DESCRIPTOR_START.match(text)), None
    )
    if start is None:
        return None
    descriptor, data = None, b""
    for text in java_class.strings[start:]:
        data += text.encode("latin-1", "replace")
        try:
            file = FileDescriptorProto.FromString(data)
        except DecodeError:
            continue
        descriptor = file
        if file.HasField("options"):
            break
    if descriptor is not None and not _has_valid_strings(descriptor):
        raise YarnsniffError(f"the descriptor in the class {java_class.name} is corrupt")
    return descriptor


def _has_valid_strings(message: Message) -> bool:
    """Return True if every string in `message` is UTF-8. protobuf returns any other string as bytes."""
    for field, value in message.ListFields():
        values = value if field.is_repeated else [value]
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in values):
            return False
        if field.message_type and not all(map(_has_valid_strings, values)):
            return False
    return True


def _find_protocols(classes: dict[str, JavaClass], files: dict[str, FileDescriptorProto]) -> dict[str, str]:
    """Return the full service name of each protocol, by its name on the wire."""
    services, method_counts = {}, {}
    for outer_class, file in files.items():
        for service in file.service:
            full_name = f"{file.package}.{service.name}".lstrip(".")
            services[_get_blocking_interface_name(outer_class, file, service.name)] = full_name
            method_counts[full_name] = len(service.method)
    protocols = dict(services)
    for java_class in classes.values():
        for parent in _find_superinterfaces(java_class, classes) & services.keys():
            name = java_class.annotations.get(PROTOCOL_INFO, {}).get("protocolName") or java_class.name
            # In 2.10, the Router's small admin service has the NameNode's protocol name; keep the larger.
            protocols[name] = max(
                protocols.get(name, services[parent]), services[parent], key=method_counts.__getitem__
            )
    # 0.23 has no protocol interfaces, and sends the names of the generated ones.
    return {
        name: service for name, service in protocols.items() if not name.endswith(_BLOCKING_INTERFACE_SUFFIX)
    } or protocols


def _get_blocking_interface_name(outer_class: str, file: FileDescriptorProto, service: str) -> str:
    scope = (
        outer_class[: outer_class.rfind(".") + 1] if file.options.java_multiple_files else f"{outer_class}$"
    )
    return f"{scope}{service}{_BLOCKING_INTERFACE_SUFFIX}"


def _find_superinterfaces(java_class: JavaClass, classes: dict[str, JavaClass]) -> set[str]:
    """Return the names of all interfaces that `java_class` extends, directly or indirectly."""
    interfaces: set[str] = set()
    pending = list(java_class.interfaces)
    while pending:
        name = pending.pop()
        if name not in interfaces and name in classes:
            pending += classes[name].interfaces
        interfaces.add(name)
    return interfaces
