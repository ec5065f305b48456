import io
import re
import subprocess

import pytest

import yarnsniff
from tests.capture.encapsulations import encapsulate_packets
from tests.capture.packets import (
    START_MICROSECONDS,
    build_ethernet,
    build_ip,
    build_tcp,
    encode_pcap,
    read_ipv4_packets,
)
from tests.export.connections import (
    CLIENT_ID,
    PROTOCOL,
    SyntheticConnection,
    build_context,
    build_error_response,
    build_request,
    build_response,
    build_submission,
)
from tests.export.helpers import (
    export_pcapng,
    find_leaked_secrets,
    get_reference_secrets,
    reassemble_streams,
)
from tests.support import CANARY, CAPTURES, comparable, truth
from yarnsniff.capture import CaptureFiles, decoder
from yarnsniff.dissect import Notice, NoticeKind
from yarnsniff.export.pcapng.assembler import UNSELECTED_PACKETS
from yarnsniff.schema.encoding import encode_delimited_field as field
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response, SaslMessage, WrappedMessage
from yarnsniff.wire.legacy import v5, v7
from yarnsniff.wire.varint import add_length_prefix

SHELL, FAILURES = CAPTURES / "3.4.2-shell.pcap", CAPTURES / "3.4.2-failures.pcap"
INTEGRITY, PRIVACY = (CAPTURES / f"3.4.2-kerberos-{name}.pcap" for name in ("integrity", "privacy"))
KEYTAB = CAPTURES / "3.4.2-kerberos-privacy.yarn.keytab"
UNENCRYPTED_CAPTURES = [
    capture
    for pattern in ("*.truth.*", "legacy/*.truth.*")
    for reference_path in sorted(CAPTURES.glob(pattern))
    for capture in reference_path.parent.glob(reference_path.name.replace(".truth.jsonl.gz", ".pcap*"))
    if "privacy" not in capture.name
]
SECRET = CANARY.encode()


def read_calls(capture, **options):
    source = io.BytesIO(capture) if isinstance(capture, bytes) else capture
    return [call.to_dict() for call in yarnsniff.read(source, **options)]


def count_packets(data):
    return sum(len(batch.packets) for batch in CaptureFiles([io.BytesIO(data)], keep_packets=True))


def drop_keys(records, *names):
    return [{key: value for key, value in record.items() if key not in names} for record in records]


def run_tshark(data, *arguments):
    checks = ["-o", "ip.check_checksum:TRUE", "-o", "tcp.check_checksum:TRUE"]
    command = ["tshark", "-n", "-r", "-", *checks, "-T", "fields", *arguments]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.decode().splitlines()


@pytest.mark.parametrize("capture", UNENCRYPTED_CAPTURES, ids=lambda path: path.name)
def test_export_preserves_calls_and_leaks_no_secret(capture):
    data, totals = export_pcapng(capture)
    secrets = get_reference_secrets(capture)
    assert len(secrets) > 1 or capture.parent.name == "legacy"  # where an insecure cluster had no keys
    assert not find_leaked_secrets(data, secrets)
    assert read_calls(data) == read_calls(capture)
    assert totals.call_count == totals.selected_count
    assert not re.search(rb"(response|rspauth)=[0-9a-f]{32}", reassemble_streams(data))


def test_export_with_show_secrets_keeps_secrets():
    data, _ = export_pcapng(SHELL, show_secrets=True)
    assert find_leaked_secrets(data, get_reference_secrets(SHELL)) == get_reference_secrets(SHELL)
    assert comparable(read_calls(data, show_secrets=True)) == comparable(truth(SHELL))


@pytest.mark.parametrize("kind", ["arcfour-hmac", "des3-cbc-sha1", "aes256-cts-hmac-sha384-192"])
def test_export_of_each_signed_token_layout_preserves_calls(kind):
    capture = CAPTURES / f"secured/{kind}.integrity.pcap"
    data, totals = export_pcapng(capture)
    assert read_calls(data) == read_calls(capture) != []
    assert not totals.zeroed_counts


@pytest.mark.parametrize("show_secrets", [False, True])
@pytest.mark.parametrize(
    ("capture", "filters"),
    [
        (SHELL, {"method": "allocate"}),
        (FAILURES, {"errors": True}),
        (FAILURES, {"app": "3"}),
        (INTEGRITY, {"method": "allocate,submitApplication"}),
        (CAPTURES / "3.4.2-midstream.pcap.xz", {"slower_than": "20ms", "method": "nodeHeartbeat,get*"}),
        *(
            (capture, {"method": "allocate,get*Report"})
            for capture in UNENCRYPTED_CAPTURES
            if "legacy" in capture.parts
        ),
    ],
)
def test_export_with_filter_keeps_only_selected_calls(capture, filters, show_secrets):
    data, _ = export_pcapng(capture, show_secrets, **filters)
    expected, actual = read_calls(capture, **filters), read_calls(data)
    assert drop_keys(actual, "user", "problem") == drop_keys(expected, "user", "problem") != []
    # If the connection context has no user, the user came from a call that the filter excluded.
    connection_users = [call.connection.user for call in yarnsniff.read(capture, **filters)]
    assert [
        user and call["user"] for user, call in zip(connection_users, actual, strict=True)
    ] == connection_users


def test_export_with_errors_filter_keeps_failed_connections():
    def read_notices(capture):
        results = yarnsniff.read(capture).results()
        return [
            (result.kind, result.client, result.detail) for result in results if isinstance(result, Notice)
        ]

    actual = read_notices(io.BytesIO(export_pcapng(FAILURES, errors=True)[0]))
    assert actual == read_notices(FAILURES)
    assert {kind for kind, _, _ in actual} == {NoticeKind.REFUSED, NoticeKind.HANDSHAKE_FAILED}


def test_export_overwrites_kerberos_tickets():
    capture = CAPTURES / "3.4.2-kerberos-authentication.pcap"
    oid = bytes.fromhex("06092a864886f712010202")
    assert oid in capture.read_bytes()
    assert oid not in export_pcapng(capture)[0]


def test_export_omits_and_counts_encrypted_calls():
    data, totals = export_pcapng(PRIVACY, keytabs=[KEYTAB])
    assert totals.selected_count == 51
    assert totals.call_count == 0
    assert totals.omitted_counts["messages that are encrypted, and so cannot be sanitized"] >= 120
    assert not read_calls(data, keytabs=[KEYTAB])


@pytest.mark.parametrize("keytabs", [(), [KEYTAB]])
def test_export_with_show_secrets_keeps_encrypted_calls(keytabs):
    data, _ = export_pcapng(PRIVACY, show_secrets=True, keytabs=keytabs)
    assert read_calls(data, keytabs=[KEYTAB]) == read_calls(PRIVACY, keytabs=[KEYTAB]) != []


@pytest.mark.needs("tshark")
def test_export_read_by_tshark_has_comments_and_valid_checksums():
    capture = CAPTURES / "3.4.2-ipv6.pcap"
    data, _ = export_pcapng(capture)
    allocate_count = sum(call["method"] == "allocate" for call in truth(capture))
    actual = run_tshark(data, "-Y", 'frame.comment contains "allocate"', "-e", "frame.comment")
    assert len(actual) == 2 * allocate_count
    assert re.match(r"allocate request, call \d+, SUCCESS in .* application_\d+_0001", actual[0])
    rows = run_tshark(data, "-Y", "tcp.len > 0", "-e", "tcp.checksum.status", "-e", "tcp.analysis.flags")
    assert set(rows) == {"1\t"}


@pytest.mark.parametrize(
    "encapsulation",
    ["ethernet with padding", "vlan", "vxlan in fragments", "fragments", "erspan 2", "length 0"],
)
def test_export_of_encapsulated_packets_preserves_calls(encapsulation):
    link_type, frames = encapsulate_packets(encapsulation, read_ipv4_packets())
    data, _ = export_pcapng(encode_pcap(frames, link_type))
    assert comparable(read_calls(data)) == comparable(read_calls(SHELL))
    assert not find_leaked_secrets(data, get_reference_secrets(SHELL))


def test_export_with_short_snap_length_keeps_method_names():
    capture = encode_pcap(read_ipv4_packets(), snap=400)
    data, totals = export_pcapng(capture)
    assert totals.zeroed_counts["bodies that are truncated in the capture"]
    assert not find_leaked_secrets(data, get_reference_secrets(SHELL))
    assert [call["method"] for call in read_calls(data)] == [call["method"] for call in read_calls(capture)]


def build_frame(*parts):
    return len(b"".join(parts)).to_bytes(4, "big") + b"".join(parts)


def build_header(call_id, kind=2, extra=b""):
    return add_length_prefix(
        bytes([8, kind, 16, 0, 24, 2 * call_id]) + field(4, CLIENT_ID) + b"\x28\0" + extra
    )


METHOD_HEADER = add_length_prefix(field(1, b"getClusterMetrics") + field(2, PROTOCOL.encode()) + b"\x18\1")
SECRET_LOCATIONS = {
    "an unknown field": (build_request(1, body=field(77, SECRET)), build_response(1)),
    "an unknown method": (
        build_request(1, "vendorCall", field(1, SECRET)),
        build_response(1, field(2, SECRET)),
    ),
    "a body that does not parse": (
        build_request(1, body=b"\xff" + SECRET),
        build_response(1, b"\x0a\x7f" + SECRET),
    ),
    "a field of the wrong type": (build_request(1, "getApplications", field(5, SECRET)), build_response(1)),
    "a group": (build_request(1, body=b"\x4b" + field(1, SECRET) + b"\x4c"), build_response(1)),
    "header credentials": (
        build_frame(
            build_header(1, extra=field(10, SECRET) + field(7, field(1, b"c") + field(2, SECRET))),
            METHOD_HEADER,
            b"\0",
        ),
        build_response(1),
    ),
    "bytes after the body": (build_frame(build_header(1), METHOD_HEADER, b"\0", SECRET), build_response(1)),
    "a Writable": (
        build_frame(build_header(1, kind=1), bytes(8), b"\0\1P\0\7getTask", SECRET),
        build_response(1, SECRET),
    ),
    "error text": (
        build_request(1),
        build_error_response(1, "ERROR", f"bad login, password={CANARY}\n\tat Main"),
    ),
    "a fatal error": (build_request(1), build_error_response(-1, "FATAL", f"jdbc://u:{CANARY}@db")),
    "junk between frames": (build_request(1) + SECRET, SECRET + build_response(1)),
    "a SASL token": (
        v9.write_sasl(SaslMessage("RESPONSE", b"x=1," + SECRET), True) + build_request(1),
        build_response(1),
    ),
}


@pytest.mark.parametrize("location", SECRET_LOCATIONS)
def test_export_with_secret_in_unusual_location_leaks_nothing(location):
    request_bytes, response_bytes = SECRET_LOCATIONS[location]
    capture = SyntheticConnection().open().send(True, request_bytes).send(False, response_bytes).capture()
    data, _ = export_pcapng(capture)
    assert SECRET in capture
    assert SECRET not in data
    ignored_keys = ["problem", "error", *["request"] * (location == "a group")]
    assert drop_keys(read_calls(data), *ignored_keys) == drop_keys(read_calls(capture), *ignored_keys) != []


@pytest.mark.parametrize("dialect", [v5, v7])
@pytest.mark.parametrize("status", ["ERROR", "FATAL"])
def test_export_of_legacy_error_leaks_nothing(dialect, status):
    failed = Response(2, 0, status, None, 0, "java.io.IOException", f"password={CANARY}")
    connection = SyntheticConnection().send(
        True, dialect.write_preamble() + dialect.write_context(ConnectionContext("com.acme.P", "bob"))
    )
    connection.send(True, dialect.write_request(1, "com.acme.P", "vendorCall", field(1, SECRET)))
    connection.send(False, dialect.write_response(Response(1, 0, "SUCCESS", b"\xff" + SECRET, 0)))
    connection.send(True, dialect.write_request(2, "com.acme.P", "vendorCall", b""))
    capture = connection.send(False, dialect.write_response(failed)).capture()
    data, totals = export_pcapng(capture)
    assert SECRET not in data
    assert read_calls(data) == read_calls(capture) != []
    assert totals.zeroed_counts == {"bodies that do not parse": 1}


def test_export_of_unterminated_writable_response_leaks_nothing():
    value = b"\0\x20org.apache.hadoop.mapred.JvmTask" * 2 + SECRET * 50
    connection = SyntheticConnection().send(
        True, v5.write_preamble() + v5.write_context(ConnectionContext("com.acme.P", "bob"))
    )
    for call_id in (b"\0\0\0\1", b"\0\0\0\2"):
        connection.send(True, build_frame(call_id, b"\0\7getTask", SECRET)).send(
            False, call_id + bytes(4) + value
        )
    data, _ = export_pcapng(connection.capture())
    assert SECRET not in data
    assert read_calls(data) == read_calls(connection.capture()) != []


def test_export_omits_retransmitted_and_reset_payloads():
    frame = build_submission(1)
    connection = (
        SyntheticConnection().open().send(True, frame).send(True, frame, retransmitted_size=len(frame))
    )
    connection.send(True, frame[-40:] + build_request(2), retransmitted_size=40).send(
        False, build_response(1) + build_response(2)
    )
    data, totals = export_pcapng(connection.send(False, SECRET, "RA").capture())
    assert SECRET not in data
    assert [(call["call_id"], call["status"]) for call in read_calls(data)] == [
        (1, "SUCCESS"),
        (2, "SUCCESS"),
    ]
    assert totals.omitted_counts[UNSELECTED_PACKETS] == 2
    launch = read_calls(data, show_secrets=True)[0]["request"]["application_submission_context"]
    assert launch["am_container_spec"] == {
        "environment": [{"key": "A", "value": "*" * len(CANARY)}],
        "command": ["run " + "*" * len(f" --with {CANARY} ")],
    }


@pytest.mark.needs("tshark")
@pytest.mark.parametrize("show_secrets", [False, True])
def test_export_removes_unselected_frames_from_shared_packet(show_secrets):
    connection = (
        SyntheticConnection()
        .open()
        .send(True, build_request(1) + build_submission(2, "unselected") + build_request(3))
    )
    connection.send(False, build_response(2) + build_response(1) + build_response(3), "FA")
    data, _ = export_pcapng(connection.capture(), show_secrets, method="getClusterMetrics")
    assert b"unselected" not in data
    assert [(call["call_id"], call["user"], call["status"]) for call in read_calls(data)] == [
        (1, "alice", "SUCCESS"),
        (3, "alice", "SUCCESS"),
    ]
    assert set(run_tshark(data, "-e", "ip.checksum.status", "-e", "tcp.checksum.status")) == {"1\t1"}


def build_signed_token(content, from_client):
    return v9.write_sasl(WrappedMessage(content + b"signature!\0\1\0\0\0\0"), from_client)


def test_export_with_frames_across_signed_tokens_preserves_calls():
    inner = build_context() + build_request(1, "getQueueInfo", field(1, b"unselected")) + build_submission(2)
    split_offset = inner.index(SECRET) + 3
    connection = SyntheticConnection().send(True, v9.write_preamble(True))
    connection.send(True, build_signed_token(inner[:split_offset], True)).send(
        True, build_signed_token(inner[split_offset:], True)
    )
    connection.send(False, build_signed_token(build_response(1) + build_response(2), False))
    assert read_calls(export_pcapng(connection.capture())[0]) == read_calls(connection.capture())
    data, _ = export_pcapng(connection.capture(), method="submitApplication")
    assert not re.search(rb"unselected|signature!|" + SECRET[3:], data)
    assert read_calls(data) == read_calls(connection.capture(), method="submitApplication") != []


def test_export_omits_other_connection_with_same_ports():
    first = (
        SyntheticConnection()
        .open()
        .send(True, build_request(1))
        .send(False, build_response(1))
        .send(True, b"", "RA")
    )
    second = (
        SyntheticConnection(5_000_000, first.packets).send(True, b"GET /" + SECRET).send(False, b"", "FA")
    )
    data, _ = export_pcapng(second.capture())
    assert count_packets(data) == 6


def test_export_of_fatal_error_that_repeats_later_secret_leaks_nothing():
    first = SyntheticConnection().open().send(True, build_request(1))
    first.send(False, build_error_response(-1, "FATAL", f"no queue named {CANARY}")).send(True, b"", "RA")
    second = SyntheticConnection(5_000_000, first.packets).open().send(True, build_submission(1))
    data, _ = export_pcapng(second.capture())
    assert SECRET not in data
    assert read_calls(data)[0]["error"].startswith("no queue named *")


def test_export_of_refusal_in_later_batch_than_its_syn_keeps_both(monkeypatch):
    monkeypatch.setattr(decoder, "BATCH_BYTES", 1)
    syn = bytes(build_ip() / build_tcp(b"", flags="S"))
    reset = bytes(
        build_ip(src="10.0.0.2", dst="10.0.0.1")
        / build_tcp(b"", sport=8030, dport=40000, seq=0, ack=8, flags="RA")
    )
    datagrams = [bytes(build_ip(proto=17) / bytes(60_000))] * 4
    data, _ = export_pcapng(encode_pcap(enumerate([syn, *datagrams, reset], START_MICROSECONDS)))
    assert [result.kind for result in yarnsniff.read(io.BytesIO(data)).results()] == [NoticeKind.REFUSED]


@pytest.mark.parametrize("capture", [FAILURES, INTEGRITY], ids=lambda path: path.name)
def test_export_without_fast_path_is_identical(capture, monkeypatch):
    expected, _ = export_pcapng(capture)
    monkeypatch.setattr("yarnsniff.export.pcapng.exporter.sanitize_plain_frame", lambda message, call: None)
    assert export_pcapng(capture)[0] == expected


@pytest.mark.parametrize(("retention", "expected_count"), [(100, 7), (0, 6)])
def test_export_keeps_last_ack_until_closed_connection_is_evicted(retention, expected_count, monkeypatch):
    monkeypatch.setattr(decoder, "BATCH_BYTES", 1)
    monkeypatch.setattr("yarnsniff.export.pcapng.assembler._CLOSED_CONNECTION_RETENTION", retention)
    connection = SyntheticConnection().open().send(True, build_request(1)).send(False, build_response(1))
    connection.send(True, b"", "FA")
    datagram = bytes(build_ethernet() / build_ip(proto=17) / bytes(60_000))
    connection.packets += [(connection.packets[-1][0], datagram)] * 4
    data, _ = export_pcapng(connection.send(False, b"", "A").capture())
    assert count_packets(data) == expected_count
