"""The schema file format: a version line, a JSON index line, and a binary FileDescriptorSet.

The index holds the offsets of each file's descriptor, so that a reader parses only those that it uses.
"""

from typing import NamedTuple

import orjson
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from yarnsniff.errors import YarnsniffError
from yarnsniff.schema.descriptors import get_full_name, iter_type_names
from yarnsniff.schema.encoding import encode_delimited_field

MAGIC = b"yarnsniff-schema "
VERSION = b"1"


class StoredFile(NamedTuple):
    descriptor: bytes
    imports: list[str]
    symbols: list[str]  # full names of its messages, enums and services


def to_stored_file(file: FileDescriptorProto) -> StoredFile:
    symbols = [
        *sorted(iter_type_names(file)),
        *(get_full_name(file, service.name) for service in file.service),
    ]
    return StoredFile(file.SerializeToString(), list(file.dependency), symbols)


def pack_schema_file(files: dict[str, StoredFile], protocols: dict[str, str]) -> bytes:
    descriptors, index = b"", {}
    for name, file in files.items():
        descriptors += encode_delimited_field(1, file.descriptor)
        span = [len(descriptors) - len(file.descriptor), len(descriptors)]
        index[name] = {"span": span, "imports": file.imports, "symbols": file.symbols}
    header = orjson.dumps({"protocols": protocols, "files": index, "size": len(descriptors)})
    return b"\n".join([MAGIC + VERSION, header, descriptors])


def unpack_schema_file(
    data: bytes, source: str, trusted: bool
) -> tuple[dict[str, StoredFile], dict[str, str]]:
    """Return the files and protocols in `data`, the contents of `source`. `trusted` skips the index check."""
    version_line, _, rest = data.partition(b"\n")
    if not version_line.startswith(MAGIC):
        raise YarnsniffError(f"{source}: not a schema file; `yarnsniff schema import` makes one from jars")
    version = version_line.removeprefix(MAGIC)
    if version != VERSION and version.isdigit():
        raise YarnsniffError(f"{source}: schema format {version.decode()} needs a newer yarnsniff")
    index_line, _, descriptors = rest.partition(b"\n")
    try:
        header = orjson.loads(index_line)
        if version != VERSION or header["size"] != len(descriptors):
            raise ValueError
        files = {
            name: StoredFile(descriptors[slice(*file["span"])], file["imports"], file["symbols"])
            for name, file in header["files"].items()
        }
        if not trusted and not _is_index_consistent(files, header["protocols"]):
            raise ValueError
        return files, header["protocols"]
    except (ValueError, KeyError, TypeError, AttributeError, DecodeError) as error:
        raise YarnsniffError(f"{source}: the schema file is corrupt; import it again") from error


def _is_index_consistent(files: dict[str, StoredFile], protocols: dict[str, str]) -> bool:
    """Return True if the index entries `files` and `protocols` match the descriptors."""
    services: set[str] = set()
    for name, stored_file in files.items():
        file = FileDescriptorProto.FromString(stored_file.descriptor)
        if file.name != name or to_stored_file(file)[1:] != stored_file[1:]:
            return False
        services.update(get_full_name(file, service.name) for service in file.service)
    return services.issuperset(protocols.values())
