"""Looks up protocols, methods and message types by name. Descriptors are loaded on first use."""

import os
from functools import cache
from typing import NamedTuple

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from yarnsniff.errors import YarnsniffError
from yarnsniff.schema.body import BodyType
from yarnsniff.schema.file_format import unpack_schema_file

ERAS = {
    "v9": "2.2 to 3.5",
    "2.0.3": "2.0.3 to 2.0.6",
    "0.23.5": "0.23.5 to 0.23.11",
    "2.0.2": "2.0.2, 0.23.3 and 0.23.4",
    "2.0.0": "2.0.0, 2.0.1, 0.23.0 and 0.23.1",
}
MAX_SCHEMA_FILE_SIZE = 256 << 20


class MethodSchema(NamedTuple):
    name: str
    request_type: BodyType
    response_type: BodyType


class Schema:
    """The protocols and message types of one schema file."""

    def __init__(self, data: bytes, name: str, trusted: bool = False) -> None:
        """Read the schema file `data`. If `trusted`, skip the index check, which parses every descriptor."""
        self.name = name
        self.files, self._protocols = unpack_schema_file(data, name, trusted)
        self.symbols = {symbol: name for name, file in self.files.items() for symbol in file.symbols}
        self._pool = DescriptorPool()
        self._loaded: dict[str, FileDescriptor] = {}
        self._types: dict[str, BodyType] = {}
        self._methods: dict[tuple[str, str], MethodSchema] = {}

    def get_protocols(self) -> dict[str, str]:
        """Return the full service name of each protocol, by its name on the wire."""
        return self._protocols

    def get_method(self, protocol: str, name: str) -> MethodSchema | None:
        method = self._methods.get((protocol, name))
        if method is None and protocol in self._protocols:
            descriptor = self.get_service(protocol).methods_by_name.get(name)
            if descriptor is not None:
                types = (
                    self.type(message.full_name)
                    for message in (descriptor.input_type, descriptor.output_type)
                )
                method = self._methods[protocol, name] = MethodSchema(name, *types)
        return method

    def get_service(self, protocol: str) -> ServiceDescriptor:
        name = self._protocols[protocol]
        service: ServiceDescriptor = self.get_file(self.symbols[name]).services_by_name[
            name.rpartition(".")[2]
        ]
        return service

    def type(self, name: str) -> BodyType:
        """Return the message type with the full name `name`. Raise KeyError if there is none."""
        if name not in self._types:
            self.get_file(self.symbols[name])
            self._types[name] = BodyType(self._pool.FindMessageTypeByName(name))
        return self._types[name]

    def get_file(self, name: str) -> FileDescriptor:
        """Return the descriptor of the `.proto` file `name`, loading it and its imports if necessary."""
        if name not in self._loaded:
            try:
                for imported in self.files[name].imports:
                    self.get_file(imported)
                self._loaded[name] = self._pool.AddSerializedFile(self.files[name].descriptor)
            except (TypeError, KeyError, RecursionError) as error:
                raise YarnsniffError(f"{self.name}: cannot load {name}: {error}") from error
        return self._loaded[name]


@cache
def load_era(era: str) -> Schema:
    """Return the bundled schema of `era`, which is a key of `ERAS`."""
    if era not in ERAS:
        raise YarnsniffError(f"unknown era {era!r}; expected one of {', '.join(ERAS)}")
    with open(os.path.join(os.path.dirname(__file__), "eras", f"{era}.schema"), "rb") as file:
        return Schema(file.read(), era, trusted=True)


def load_schema_file(path: str | os.PathLike[str]) -> Schema:
    """Load a file written by `yarnsniff schema import`."""
    with open(path, "rb") as file:
        return _get_cached_schema(file.read(MAX_SCHEMA_FILE_SIZE), os.fspath(path))


_get_cached_schema = cache(
    Schema
)  # renderers are cached for the life of the process, so equal files share one Schema
