"""Bodies decoded by Hadoop's own classes, and minimal jars for the importer."""

import struct
import zipfile
from functools import cache

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tests.support import CAPTURES, truth
from yarnsniff.schema import load_era

ERA_OF_CAPTURE = {"0.23.1": "2.0.0", "0.23.11": "0.23.5", "2.0.2": "2.0.2", "2.0.5": "2.0.3"}


def get_yarn_type(name):
    return load_era("v9").type(f"hadoop.yarn.{name}Proto")


@cache
def load_reference_bodies():
    """Return the type and the fields of every protobuf body in the bundled truth files."""
    bodies = []
    for path in sorted(CAPTURES.rglob("[0-9]*.truth.jsonl.gz")):
        schema = load_era(ERA_OF_CAPTURE.get(path.name.partition("-")[0], "v9"))
        for call in truth(path.with_name(path.name.replace(".truth.jsonl.gz", ".pcap"))):
            for side in ("request", "response"):
                if call[side] is not None:
                    bodies.append(
                        (
                            getattr(schema.get_method(call["protocol"], call["method"]), f"{side}_type"),
                            call[side],
                        )
                    )
    return bodies


def iter_json_objects(value):
    """Yield every object in the JSON `value`, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_json_objects(item)


def build_java_class(name, interfaces=(), strings=(), protocol_name=None):
    """Build a class file with the constants `strings`. It is an interface if `interfaces` is not empty."""
    pool = []

    def add_constant(tag, data):
        pool.append(bytes([tag]) + data)
        return struct.pack(">H", len(pool))

    def add_utf8(text):
        data = text.encode().replace(b"\0", b"\xc0\x80")
        return add_constant(1, struct.pack(">H", len(data)) + data)

    def add_class(text):
        return add_constant(7, add_utf8(text.replace(".", "/")))

    body = struct.pack(">H", 0x601 if interfaces else 0x31) + add_class(name) + add_class("java.lang.Object")
    body += struct.pack(">H", len(interfaces)) + b"".join(map(add_class, interfaces)) + bytes(4)
    for text in strings:
        add_constant(8, add_utf8(text))
    if protocol_name:
        annotation = (
            b"\0\1" + add_utf8("Lorg/apache/hadoop/ipc/ProtocolInfo;") + b"\0\1" + add_utf8("protocolName")
        )
        annotation += b"s" + add_utf8(protocol_name)
        body += (
            b"\0\1" + add_utf8("RuntimeVisibleAnnotations") + struct.pack(">I", len(annotation)) + annotation
        )
    else:
        body += bytes(2)
    return b"\xca\xfe\xba\xbe\0\0\0\x34" + struct.pack(">H", len(pool) + 1) + b"".join(pool) + body


VENDOR_DESCRIPTOR = """
    name: "../acme.proto" package: "acme" dependency: "yarn_protos.proto"
    message_type {
      name: "QuotaRequest"
      field { name: "application" number: 1 type: TYPE_MESSAGE type_name: ".hadoop.yarn.ApplicationIdProto" }
      field { name: "blob" number: 2 type: TYPE_BYTES }
      field { name: "apiKey" number: 3 type: TYPE_STRING }
      field { name: "elsewhere" number: 4 type: TYPE_MESSAGE type_name: ".absent.Type" }
    }
    message_type { name: "QuotaResponse" field { name: "left" number: 1 type: TYPE_SINT64 } }
    service {
      name: "QuotaService"
      method { name: "getQuota" input_type: ".acme.QuotaRequest" output_type: ".acme.QuotaResponse" }
    }
    options { java_package: "com.acme" java_outer_classname: "Quota" }
"""


def write_vendor_jar(path):
    descriptor = (
        text_format.Parse(VENDOR_DESCRIPTOR, FileDescriptorProto()).SerializeToString().decode("latin-1")
    )
    pieces = [descriptor[offset : offset + 40] for offset in range(0, len(descriptor), 40)]
    blocking = "com.acme.Quota$QuotaService$BlockingInterface"
    classes = {
        "com.acme.Quota": {"strings": ["internalBuildGeneratedFileFrom", *pieces, "Application"]},
        "com.acme.QuotaPB": {"interfaces": [blocking]},
        "com.acme.AliasPB": {"interfaces": ["com.acme.QuotaPB"], "protocol_name": "acme.Alias"},
    }
    with zipfile.ZipFile(path, "w") as jar:
        jar.writestr(f"{blocking.replace('.', '/')}.class", build_java_class(blocking))
        for name, parts in classes.items():
            jar.writestr(f"{name.replace('.', '/')}.class", build_java_class(name, **parts))
    return path
