"""The fuzz targets. Each may reject its input with a YarnsniffError; any other exception is a finding."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tests.fuzz import avro, files, mutators, packets, rpc
from yarnsniff.errors import YarnsniffError


class Target(NamedTuple):
    run: Callable
    iter_seeds: Callable
    mutate: Callable | None = None

    def check(self, data):
        with suppress(YarnsniffError):
            self.run(data)


def _create_dialect_target(*names):
    return Target(rpc.run, lambda: rpc.iter_seeds(rpc.list_captures(), names), rpc.mutate)


TARGETS = {
    "capture": Target(packets.run_capture, packets.iter_capture_seeds),
    "tcp": Target(packets.run_tcp, packets.iter_tcp_seeds),
    "v9": _create_dialect_target("9"),
    "v5": _create_dialect_target("5"),
    "v7": _create_dialect_target("7", "8", "7 or 8"),
    "avro": _create_dialect_target("4"),
    "avro-protocol": Target(avro.run, avro.iter_seeds, mutators.mutate_json_lines),
    "class": Target(files.run_class, files.iter_class_seeds),
    "descriptor": Target(files.run_descriptor, files.iter_descriptor_seeds, mutators.mutate_protobuf),
    "schema": Target(files.run_schema, files.iter_schema_seeds, mutators.mutate_json_lines),
    "session": Target(files.run_session, files.iter_session_seeds, mutators.mutate_json_lines),
    "kerberos": Target(files.run_kerberos, files.iter_kerberos_seeds, files.mutate_kerberos),
}
