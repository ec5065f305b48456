"""Fuzz targets for input files other than captures: jars, schemas, sessions and keytabs."""

import re
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import orjson

from tests.fuzz import rpc
from tests.schema.helpers import build_java_class, write_vendor_jar
from tests.support import CAPTURES
from yarnsniff import read
from yarnsniff.errors import YarnsniffError
from yarnsniff.lab.cache import get_cache_directory
from yarnsniff.replay.planning.planner import make_plan
from yarnsniff.replay.session import file_format
from yarnsniff.replay.session.extraction import extract_all
from yarnsniff.schema import BodyError, Schema, load_era, proto_text
from yarnsniff.schema.importer.jars import GENERATED_CLASS_MARKER, read_release
from yarnsniff.schema.importer.pipeline import build_schema_file

MAX_SEED_SIZE = 6 << 10
# Fields 1 to 5 as varints, as empty bytes, and as messages.
BODIES = [
    b"".join(bytes([number << 3 | kind]) + value for number in range(1, 6))
    for kind, value in ((0, b"\1"), (2, b"\0"), (2, b"\4\x08\1\x12\0"))
]


@cache
def _get_temporary_directory():
    return tempfile.TemporaryDirectory(prefix="yarnsniff-fuzz-")


def _write_file(name, data=b""):
    path = Path(_get_temporary_directory().name, name)
    path.write_bytes(data)
    return path


@cache
def _build_vendor_jar():
    return write_vendor_jar(_write_file("vendor.jar")).read_bytes()


def run_class(data):
    """Import `data` as a jar if it is one, and otherwise as a class added to a vendor jar."""
    jar = _write_file("input.jar", data if data.startswith(b"PK") else _build_vendor_jar())
    if not data.startswith(b"PK"):
        with zipfile.ZipFile(jar, "a") as archive:
            archive.writestr("Input.class", data)
    build_schema_file([read_release([jar])])


def iter_class_seeds():
    """Yield a vendor jar and its classes, and Hadoop's own classes if the lab has cached any."""
    yield _build_vendor_jar()
    for path in [
        _write_file("vendor.jar", _build_vendor_jar()),
        *sorted(get_cache_directory().glob("hadoop-*/hadoop-yarn-api-*.jar")),
    ]:
        with zipfile.ZipFile(path) as jar:
            small_classes = [
                jar.read(entry) for entry in jar.infolist() if 0 < entry.file_size < MAX_SEED_SIZE
            ]
        yield from [
            data for data in small_classes if b"BlockingInterface" in data or GENERATED_CLASS_MARKER in data
        ][:12]


def run_descriptor(data):
    """Import `data` as a file descriptor in a jar, and use the resulting schema."""
    strings = [GENERATED_CLASS_MARKER.decode(), data.decode("latin-1")]
    with zipfile.ZipFile(jar := _write_file("input.jar"), "w") as archive:
        archive.writestr("Input.class", build_java_class("Input", strings=strings))
    run_schema(build_schema_file([read_release([jar])]))


def iter_descriptor_seeds():
    yield from (
        file.SerializeToString() for file in read_release([write_vendor_jar(_write_file("vendor.jar"))]).files
    )
    yield from (
        file.descriptor for file in load_era("v9").files.values() if len(file.descriptor) < MAX_SEED_SIZE // 4
    )


def run_schema(data):
    schema = Schema(data, "the input")
    for protocol in schema.get_protocols():
        for name in schema.get_service(protocol).methods_by_name:
            schema.get_method(protocol, name)
    for file in map(schema.get_file, schema.files):
        proto_text.format_proto_file(file)
        for message in list(file.message_types_by_name.values())[:3]:
            for body in BODIES:
                with suppress(BodyError):
                    orjson.loads(schema.type(message.full_name).to_json(body))


def iter_schema_seeds():
    yield build_schema_file([read_release([write_vendor_jar(_write_file("vendor.jar"))])])


def run_session(data):
    """Check that a session that loads can be saved, reloaded and planned."""
    session = file_format.loads(data)
    try:
        assert len(file_format.loads(file_format.dumps(session)).steps) == len(session.steps)
    except YarnsniffError as error:
        raise AssertionError("a saved session does not load") from error
    make_plan(session)


def iter_session_seeds():
    """Yield real sessions without their repeated heartbeats and their longest calls."""
    for path in rpc.list_captures():
        with suppress(YarnsniffError):
            for session in extract_all(read(path)):
                header, *lines = file_format.dumps(session).splitlines(keepends=True)
                distinct_lines = {
                    re.sub(rb"[0-9]", b"", line): line for line in lines if len(line) < MAX_SEED_SIZE // 3
                }
                yield header + b"".join(list(distinct_lines.values())[:8])


def _list_keytabs():
    return sorted(CAPTURES.glob("secured/*.*.keytab"))


def run_kerberos(data):
    """Dissect a transcript with a keytab. `data` is the option byte, the keytab and the sends."""
    keytab, separator, sends = data[1:].partition(rpc.SEPARATOR)
    rpc.run(data[:1] + separator + sends, [_write_file("input.keytab", keytab)])


def iter_kerberos_seeds():
    for keytab in _list_keytabs():
        for messages in rpc.read_connections(keytab.with_suffix(".pcap"))[:1]:
            seed = rpc.build_seed(messages[:12], rpc.HAS_SYN)
            yield seed[:1] + keytab.read_bytes() + seed[1:]


def mutate_kerberos(data, random, mutate_bytes):
    return data.partition(rpc.SEPARATOR)[0] + rpc.mutate(data, random, mutate_bytes)[1:]
