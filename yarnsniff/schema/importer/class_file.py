"""Parses the parts of a Java class file that hold descriptors and protocol names (JVM specification, 4)."""

from dataclasses import dataclass
from typing import Any

from yarnsniff.schema.byte_reader import ByteReader

UTF8, LONG, DOUBLE, CLASS, STRING = 1, 5, 6, 7, 8
CONSTANT_SIZES = {3: 4, 4: 4, 5: 8, 6: 8, 9: 4, 10: 4, 11: 4, 12: 4, 15: 3, 16: 2, 17: 4, 18: 4, 19: 2, 20: 2}
ACC_INTERFACE = 0x200


@dataclass(frozen=True)
class JavaClass:
    name: str
    is_interface: bool
    interfaces: list[str]
    strings: list[str]
    annotations: dict[str, dict[str, Any]]


def parse_class(data: bytes) -> JavaClass:
    """Parse the class file `data`. Raise BodyError or LookupError if it is corrupt."""
    return _ClassFileReader(data).read_class()


class _ClassFileReader(ByteReader):
    def __init__(self, data: bytes) -> None:
        super().__init__(data, offset=8)  # after the magic number and the version
        self.utf8_constants: dict[int, str] = {}
        self.references: dict[int, dict[int, int]] = {CLASS: {}, STRING: {}}

    def read_u2(self) -> int:
        return self.read_unsigned(2)

    def read_class(self) -> JavaClass:
        self.read_constant_pool()
        flags, name, _superclass = self.read_u2(), self.read_class_name(), self.read_u2()
        interfaces = [self.read_class_name() for _ in range(self.read_u2())]
        for _fields_then_methods in range(2):
            for _ in range(self.read_u2()):
                self.read_bytes(6)
                self.read_attributes()
        self.offset = self.read_attributes().get("RuntimeVisibleAnnotations", 0)
        annotations = dict(self.read_annotation() for _ in range(self.read_u2())) if self.offset else {}
        strings = [self.utf8_constants[index] for index in self.references[STRING].values()]
        return JavaClass(name, bool(flags & ACC_INTERFACE), interfaces, strings, annotations)

    def read_constant_pool(self) -> None:
        index, count = 1, self.read_u2()
        while index < count:
            tag = self.read_bytes(1)[0]
            if tag == UTF8:
                self.utf8_constants[index] = (
                    self.read_bytes(self.read_u2()).replace(b"\xc0\x80", b"\0").decode(errors="replace")
                )
            elif tag in self.references:
                self.references[tag][index] = self.read_u2()
            else:
                self.offset += CONSTANT_SIZES[tag]
            index += 2 if tag in (LONG, DOUBLE) else 1

    def read_class_name(self) -> str:
        return self.utf8_constants[self.references[CLASS][self.read_u2()]].replace("/", ".")

    def read_attributes(self) -> dict[str, int]:
        """Skip an attribute table, and return the offset of each attribute by name."""
        offsets = {}
        for _ in range(self.read_u2()):
            name, size = self.read_u2(), self.read_unsigned(4)
            offsets[self.utf8_constants[name]] = self.offset
            self.offset += size
        return offsets

    def read_annotation(self) -> tuple[str, dict[str, Any]]:
        name = self.utf8_constants[self.read_u2()][1:-1].replace("/", ".")
        return name, {
            self.utf8_constants[self.read_u2()]: self.read_element_value() for _ in range(self.read_u2())
        }

    def read_element_value(self) -> Any:
        tag = self.read_bytes(1)
        if tag == b"@":
            return self.read_annotation()
        if tag == b"[":
            return [self.read_element_value() for _ in range(self.read_u2())]
        if tag == b"e":
            self.read_u2()
        return self.utf8_constants.get(self.read_u2())
