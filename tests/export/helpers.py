"""Helpers that the export tests share."""

import base64
import gzip
import io
import json
import random

from tests.capture.packets import build_ip, encode_pcap, read_ipv4_packets
from tests.export.connections import SyntheticConnection, build_error_response, build_request
from tests.schema.helpers import iter_json_objects
from tests.support import CANARY, CAPTURES, truth
from yarnsniff.capture import CaptureFiles
from yarnsniff.dissect import CallFilter, CallReader, Dissector
from yarnsniff.dissect.parallel import ParallelCallReader
from yarnsniff.export.pcapng.exporter import PcapngExporter, write_pcapng
from yarnsniff.export.pcapng.packets import encode_packet_headers

SECRET_FIELDS = {
    *("password", "bytes", "client_to_am_token_master_key"),
    *("tokens", "container_tokens", "secret_key", "secretKey"),
}
SECRET_VARIABLES = ("AppMasterTokenEnv", "AppClientTokenEnv", "AppClientSecretEnv")


def export_pcapng(capture, show_secrets=False, keytabs=(), **filters):
    """Return the exported pcapng bytes and the export's totals."""
    file = io.BytesIO()
    source = CaptureFiles([io.BytesIO(capture) if isinstance(capture, bytes) else capture], keep_packets=True)

    def open_reader(on_message, *_):
        return CallReader(
            source, Dissector(on_message=on_message, keytabs=keytabs, show_secrets=show_secrets)
        )

    shards = ParallelCallReader(
        open_reader,
        1,
        lambda: PcapngExporter(CallFilter(**filters), show_secrets),
        encode_packets=encode_packet_headers,
    )
    write_pcapng(shards, file, show_secrets)
    return file.getvalue(), shards.shard_totals[0]


def get_reference_secrets(capture):
    """Return the canary, and every password, key and Credentials blob that Hadoop's own classes decoded."""
    values = {
        base64.b64decode(value)
        for fields in iter_json_objects(truth(capture))
        for name, value in fields.items()
        if name in SECRET_FIELDS and isinstance(value, str)
    }
    values |= {
        fields["value"].encode()
        for fields in iter_json_objects(truth(capture))
        if fields.get("key") in SECRET_VARIABLES
    }
    return {value for value in values if len(value) >= 8} | {CANARY.encode()}


def reassemble_streams(data):
    """Return the payloads of each flow in sequence order, to find secrets that span two packets."""
    flows = {}
    for batch in CaptureFiles([io.BytesIO(data)]):
        for flow, sequence, _, _, payload, *_ in batch.segments:
            flows.setdefault(flow, {})[sequence] = payload
    return b"".join(payloads[sequence] for payloads in flows.values() for sequence in sorted(payloads))


def find_leaked_secrets(data, secrets):
    searched_bytes = data + reassemble_streams(data)
    return {secret for secret in secrets if secret in searched_bytes}


def as_json_record(row):
    """Return the table `row` in the format of `read --json`."""
    bodies = {name: row[name] and json.loads(row[name]) for name in ("request", "response")}
    return row | bodies


def assert_rows_equal(rows, records):
    """Assert that table `rows`, with times in microseconds, equal the `read --json` `records`."""
    assert len(rows) == len(records) > 0
    for row, record in zip(map(as_json_record, rows), records, strict=True):
        assert row["time"] == round(record["time"] * 1e6)
        assert {name: row[name] for name in record} | {"time": record["time"]} == record


def build_busy_files():
    """Return the contents of a rotated set of 30 MB by file name: a real job, spread out by other traffic.

    The last call is on a connection of its own, and its error repeats a secret of the job's submission.
    """
    packets = read_ipv4_packets(CAPTURES / "3.4.2-shell.pcap")
    connection = SyntheticConnection().open().send(True, build_request(1))
    connection.send(False, build_error_response(1, "ERROR", f"no queue named {CANARY}-environment"))
    end_time = packets[-1][0]
    packets += [(end_time + index, frame[14:]) for index, (_, frame) in enumerate(connection.packets, 1)]
    datagram = bytes(build_ip(proto=17) / random.Random(1).randbytes(60_000))
    packets = [packet for time, data in packets for packet in ((time, data), (time, datagram))]
    files = {
        f"rpc.pcap{index}": encode_pcap(packets[start : start + 150])
        for index, start in enumerate(range(0, len(packets), 150))
    }
    return {"rpc.pcap1.gz": gzip.compress(files.pop("rpc.pcap1"), 1), **files}


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return directory
